"""HumanEval, MBPP, their EvalPlus versions and DeepCoder rows, as tasks of the code environment.

HumanEval is graded by the row's `check`, and MBPP by its assertions. MBPP+ is graded by the script in `test`, and also
by the assertions if that script is not EvalPlus's. An MBPP prompt shows the function's signature but no test. In these
sets the answer gets the imports of the prompt or of `test_imports`.

DeepCoder's tests call a function, or the method of `Solution` if that class exists, or else use stdin and stdout. Every
case runs. The answer gets the original graders' imports, and `np` and `pd` if they are installed. Cases with a
`testtype` are compared by LiveCodeBench's rules, and the others by TACO's.
"""

import ast
import builtins
import json
import re
import sys
import warnings
from typing import Any

from sandloop.actors.envs.code.environment import SOLUTION_FILE, TESTS_FILE
from sandloop.actors.envs.code.judge import LONG_NUMBER
from sandloop.actors.envs.code.tests_file import CodeTests, Rules
from sandloop.actors.records import File, Task
from sandloop.orchestrator.tasks import code_scripts
from sandloop.orchestrator.tasks.rows import Row

_ANSWER_FORM = "Give the whole code in one ```python block."
_CALLS_A_FUNCTION = {"stdin": False, "stdin_stdout": False, "functional": True, "function_call": True}
# The data set's grader has numpy, and a sandbox may not. To exclude an answer that needs it would be a way out of a 0.
_LIBRARIES = "Only the standard library is sure to be installed."
_FORMS_OF_TESTS = (
    '"tests" must be a list of cases, each with an "input" and an "output", or an object whose inputs and outputs are '
    "lists of the same length"
)

_CONTEST_PACKAGES = {"np": "numpy", "pd": "pandas"}

# In LiveCodeBench's order, in which a later module's name wins: `pow` is the built-in one, and `random` the module.
_ALL_NAMES_OF = (
    "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys json "
    "builtins typing"
)
_MODULES = (
    "bisect, collections, copy, datetime, fractions, functools, heapq, io, itertools, json, math, operator, os, "
    "random, re, statistics, string, sys"
)
_RECURSION_LIMIT = 50_000
_MAX_DIGITS = 50_000
# The graders run on Python 3.11. These versions have a much lower, fixed limit on recursion through C code, which
# every cached function would meet. Without its C module, functools has a cache that is written in Python.
_DEEP_CACHES = """if sys.version_info[:2] in ((3, 12), (3, 13)):
    _modules = {name: sys.modules.pop(name) for name in ("functools", "_functools")}
    sys.modules["_functools"] = None
    functools._lru_cache_wrapper = __import__("functools")._lru_cache_wrapper
    sys.modules.update(_modules)"""


def _task(row: Row, prompt: str, tests: CodeTests, solution: str) -> Task:
    files = {TESTS_FILE: File(json.dumps(tests).encode())}
    if solution.strip():
        files[SOLUTION_FILE] = File(solution.encode(errors="replace"))
    return Task(row.id, "code", ({"role": "user", "content": f"{prompt}\n\n{_ANSWER_FORM}"},), files)


def _function_name(row: Row, name: str) -> str:
    """Refuses a name that no answer could define, since every episode would fail."""
    if not name.strip().isidentifier():
        raise row.error(f"{name!r:.80} is not a function's name")
    return name.strip()


def humaneval_task(row: Row) -> Task:
    if "test_list" in row.fields and "def check" not in row.text("test"):
        return mbpp_task(row)  # Some copies of MBPP+ have an entry point too.
    stub = row.text("prompt")
    name = _function_name(row, row.text("entry_point"))
    if name not in stub:
        raise row.error(f'"entry_point" is {name}, which "prompt" does not mention')
    script = f"{row.text('test')}\ncheck({name})\n"
    # A head with no docstring is not valid by itself.
    head = stub.rstrip()
    preamble = f"{head} ...\n" if head.endswith(":") else f"{head}\n"
    body = row.text("canonical_solution", "")
    solution = stub + body if body else ""
    tests = code_scripts.script_tests(script, preamble, [name], solution, stub)
    tests["stub"] = stub
    return _task(row, f"Complete this function.\n\n```python\n{stub.strip()}\n```", tests, solution)


def _parse(row: Row, source: str, column: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise row.error(f'"{column}" is not valid Python ({error})') from None


def _lines(row: Row, column: str) -> str:
    lines = row.nested(column) or []
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise row.error(f'"{column}" must be a list of strings')
    return "\n".join(lines)


def _mbpp_functions(tests: list[ast.Module], defined: set[str]) -> list[str]:
    """The names that an answer must define. `defined` are those of the reference solution, if there is one."""
    nodes = [node for tree in tests for node in ast.walk(tree)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    from_solution = used & defined
    if from_solution:
        return sorted(from_solution - own or from_solution)
    return sorted(called - own - vars(builtins).keys())


def _signature(name: str, definition: ast.stmt | None) -> str:
    if isinstance(definition, ast.FunctionDef):
        return f"`{name}({ast.unparse(definition.args)})`"
    if not isinstance(definition, ast.ClassDef):
        return f"`{name}`"
    methods = [_signature(node.name, node) for node in definition.body if isinstance(node, ast.FunctionDef)]
    return f"the class `{name}` with {', '.join(methods)}" if methods else f"the class `{name}`"


def _mbpp_script(row: Row, assertions: str, functions: list[str]) -> str:
    """MBPP+ has its extended tests in `test`."""
    extended = row.text("test", "")
    if code_scripts.is_from_evalplus(extended):
        # They have the inputs of `test_list` too, whose own assertions allow less than EvalPlus does.
        assertions = ""
    if re.search(r"^def check\(\w+\)", extended, re.MULTILINE) and extended.count("check(") == 1:
        extended += f"\ncheck({functions[0]})"
    return "\n".join([row.text("test_setup_code", ""), assertions, extended])


def mbpp_task(row: Row) -> Task:
    assertions = _lines(row, "test_list")
    if not assertions.strip():
        raise row.error('"test_list" is empty')
    solution = row.text("code", "")
    preamble = _lines(row, "test_imports")
    definitions = code_scripts.parse(solution).body
    defined = {node.name: node for node in definitions if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    trees = [
        _parse(row, assertions, "test_list"),
        code_scripts.parse(row.text("test_setup_code", "")),
        code_scripts.parse(preamble),
    ]
    functions = _mbpp_functions([*trees, code_scripts.outline(row.text("test", ""))], set(defined))
    if not functions:
        raise row.error('"test_list" calls no function that the answer could define')
    imports = _imports_for_tests(trees, definitions, set(defined), functions)
    script = "\n".join([*imports, _mbpp_script(row, assertions, functions)])
    heads = " and ".join(_signature(name, defined.get(name)) for name in functions)
    prompt = f"{row.text('prompt' if 'prompt' in row.fields else 'text').strip()}\nDefine {heads}."
    return _task(row, prompt, code_scripts.script_tests(script, preamble, functions, solution, prompt), solution)


def _imports_for_tests(
    tests: list[ast.Module], solution: list[ast.stmt], defined: set[str], functions: list[str]
) -> list[str]:
    """Some tests rely on the solution's imports. Here they run apart from it, so they need their own."""
    nodes = [node for tree in tests for node in ast.walk(tree)]
    owners = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    imports = [f"import {name}" for name in sorted((owners - defined) & sys.stdlib_module_names)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)} - set(functions)
    for node in solution:
        if isinstance(node, ast.Import | ast.ImportFrom) and used & {one.asname or one.name for one in node.names}:
            imports.append(ast.unparse(node))
    return imports


def _contest_preamble(rules: Rules) -> str:
    """The names that LiveCodeBench's and DeepCoder's graders give to an answer without its importing them."""
    return "\n".join(
        [
            *(f"from {module} import *" for module in _ALL_NAMES_OF.split()),
            f"import {_MODULES}",
            "from collections import ChainMap, Counter, OrderedDict",
            "from os.path import commonprefix",
            "from re import search as re_search",
            "import time" if rules == "taco" else "from time import time",
            _DEEP_CACHES,
            f"sys.setrecursionlimit({_RECURSION_LIMIT})",
            f"if hasattr(sys, 'set_int_max_str_digits'): sys.set_int_max_str_digits({_MAX_DIGITS})",
        ]
    )


def _whole_number(digits: str) -> int | dict[str, str]:
    """A number with more digits than Python converts stays text, which the judge reads."""
    return int(digits) if len(digits) <= sys.int_info.default_max_str_digits else {LONG_NUMBER: digits}


def _stream(value: Any) -> str:
    """A test's stdin or stdout, which some sources give as a list of lines."""
    if isinstance(value, list):
        return "\n".join(str(line) if isinstance(line, list) else _stream(line) for line in value)
    return str(value.get(LONG_NUMBER, value) if isinstance(value, dict) else value)


def _call_case(arguments: Any, expected: Any) -> list[Any]:
    """The arguments of a call, and the results that count as right."""
    if isinstance(arguments, str):
        lines = [line for line in arguments.split("\n") if line.strip()]
        *arguments, expected = (json.loads(text, parse_int=_whole_number) for text in (*lines, expected))
        return [arguments, [expected]]
    # Some sources wrap the result in a list of one, and some do not.
    if isinstance(expected, list) and len(expected) == 1:
        return [list(arguments), [expected, expected[0]]]
    return [list(arguments), [expected]]


def _is_functional(row: Row, case: dict[str, Any], names_a_function: bool) -> bool:
    kind = str(case.get("testtype") or case.get("type") or "").strip().lower()
    if not kind:
        return names_a_function
    if kind not in _CALLS_A_FUNCTION:
        raise row.error(f'"tests" has the type {kind!r}. The types are {", ".join(_CALLS_A_FUNCTION)}')
    return _CALLS_A_FUNCTION[kind]


def _deepcoder_cases(row: Row) -> tuple[list[list[Any]], str, Rules]:
    """The cases, the function that they call (empty if they use stdin), and whose rules compare the results."""
    raw = row.nested("tests", parse_int=_whole_number)
    if not raw:
        raise row.error('"tests" is empty')
    name = row.table(row.nested("metadata")).get("func_name")
    rules: Rules = "taco"
    try:
        if isinstance(raw, dict):
            raw = row.table(raw)
            name = raw.get("fn_name") or name
            if not all(isinstance(raw[key], list) for key in ("inputs", "outputs")):
                raise TypeError
            pairs = list(zip(raw["inputs"], raw["outputs"], strict=True))
            functional = bool(name)
        else:
            first = row.table(raw[0])
            name = first.get("fn_name") or row.table(first.get("metadata")).get("func_name") or name
            functional = _is_functional(row, first, bool(name))
            if "testtype" in first:
                rules = "livecodebench"
            # Not tidied, since null is a result that a function can have.
            listed = [{key.strip().lower(): value for key, value in case.items()} for case in raw]
            pairs = [(case["input"], case["output"]) for case in listed]
        if functional:
            cases = [_call_case(given, expected) for given, expected in pairs]
        else:
            cases = [[_stream(given), _stream(expected)] for given, expected in pairs]
    except KeyError as error:
        raise row.error(f'{_FORMS_OF_TESTS}. It has no "{error.args[0]}"') from None
    except (IndexError, TypeError, ValueError, AttributeError, RecursionError):
        raise row.error(_FORMS_OF_TESTS) from None
    if not cases:
        raise row.error('"tests" has no case')
    if not functional:
        return cases, "", rules
    if not isinstance(name, str):
        raise row.error("its function tests name no function in fn_name or metadata.func_name")
    return cases, _function_name(row, name), rules


def deepcoder_task(row: Row) -> Task:
    cases, function, rules = _deepcoder_cases(row)
    prompt = row.text("problem").strip()
    starter = row.text("starter_code", "").strip()
    if starter:
        prompt += f"\n\nStart from this code.\n\n```python\n{starter}\n```"
    elif function:
        prompt += f"\n\nDefine `{function}`."
    tests = CodeTests(preamble=_contest_preamble(rules), packages=_CONTEST_PACKAGES, cases=cases, rules=rules)
    if function:
        tests["kind"] = "calls"
        tests["functions"] = [function]
    else:
        prompt += "\n\nRead from standard input and write to standard output."
        tests["kind"] = "stdio"
    solutions = row.nested("solutions")
    solution = str(solutions[0]) if isinstance(solutions, list) and solutions else ""
    return _task(row, f"{prompt}\n\n{_LIBRARIES}", tests, solution)
