"""HumanEval, MBPP and DeepCoder rows, as tasks of the code environment."""

import ast
import builtins
import json
import sys
import warnings
from typing import Any

from actors.envs.code.environment import SOLUTION_FILE, TESTS_FILE, CodeTests
from actors.errors import BadInputError
from actors.records import File, Task
from orchestrator.tasks.rows import Row

_ANSWER_FORM = "Give the whole code in one ```python block."
_CALLS_A_FUNCTION = {"stdin": False, "stdin_stdout": False, "functional": True, "function_call": True}
# Function problems from contest sites take these for granted.
_CONTEST_IMPORTS = (
    "import bisect, collections, functools, heapq, itertools, math, re, string, sys\n"
    "from bisect import *\nfrom collections import *\nfrom functools import *\nfrom heapq import *\n"
    "from itertools import *\nfrom math import ceil, comb, floor, gcd, inf, sqrt\nfrom typing import *\n"
)


def _task(row: Row, prompt: str, tests: CodeTests, solution: str) -> Task:
    files = {TESTS_FILE: File(json.dumps(tests).encode())}
    if solution.strip():
        files[SOLUTION_FILE] = File(solution.encode(errors="replace"))
    return Task(row.id, "code", ({"role": "user", "content": f"{prompt}\n\n{_ANSWER_FORM}"},), files)


def _function_name(row: Row, name: str) -> str:
    """No answer could define any other, so every episode would fail."""
    if not name.strip().isidentifier():
        raise row.error(f"{name!r:.80} is not a function's name")
    return name.strip()


def humaneval_task(row: Row) -> Task:
    stub, name = row.text("prompt"), _function_name(row, row.text("entry_point"))
    if name not in stub:
        raise row.error(f'"entry_point" is {name}, which "prompt" does not mention')
    script = f"{row.text('test')}\ncheck({name})\n"
    # A head with no docstring is not valid by itself.
    preamble = stub.rstrip() + (" ..." if stub.rstrip().endswith(":") else "") + "\n"
    tests = CodeTests(kind="script", functions=[name], preamble=preamble, stub=stub, script=script)
    body = row.text("canonical_solution", "")
    return _task(row, f"Complete this function.\n\n```python\n{stub.strip()}\n```", tests, body and stub + body)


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


def mbpp_task(row: Row) -> Task:
    if not (assertions := _lines(row, "test_list")).strip():
        raise row.error('"test_list" is empty')
    solution = row.text("code", "")
    nodes = list(ast.walk(_parse(row, assertions, "test_list")))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    try:
        defined = {node.name: node for node in _parse(row, solution, "code").body if isinstance(node, ast.FunctionDef)}
    except BadInputError:
        defined = {}  # A bad reference solution is for `sandloop check` to report.
    functions = sorted(used & defined.keys() or called - vars(builtins).keys())
    if not functions:
        raise row.error('"test_list" calls no function that the answer could define')
    # Some tests rely on the solution's imports, and they do not run beside it.
    modules = sorted((used - called - defined.keys()) & sys.stdlib_module_names)
    script = "\n".join([*(f"import {name}" for name in modules), row.text("test_setup_code", ""), assertions])
    heads = [f"`{name}({ast.unparse(defined[name].args)})`" if name in defined else f"`{name}`" for name in functions]
    prompt = f"{row.text('prompt' if 'prompt' in row.fields else 'text').strip()}\nDefine {' and '.join(heads)}."
    tests = CodeTests(kind="script", functions=functions, preamble=_lines(row, "test_imports"), script=script)
    return _task(row, prompt, tests, solution)


def _stream(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _call_case(arguments: Any, expected: Any) -> list[Any]:
    if isinstance(arguments, str):
        return [[json.loads(line) for line in arguments.splitlines() if line.strip()], [json.loads(expected)]]
    # Some sources wrap the result in a list of one, and some do not.
    return [list(arguments), [expected, *expected] if isinstance(expected, list) and len(expected) == 1 else [expected]]


def _is_functional(row: Row, case: dict[str, Any]) -> bool:
    kind = str(case.get("testtype") or case.get("type") or "stdin").strip().lower()
    if kind not in _CALLS_A_FUNCTION:
        raise row.error(f'"tests" has the type {kind!r}. The types are {", ".join(_CALLS_A_FUNCTION)}')
    return _CALLS_A_FUNCTION[kind]


def deepcoder_task(row: Row) -> Task:
    raw, name = row.nested("tests"), row.table(row.nested("metadata")).get("func_name")
    try:
        if isinstance(raw, dict):
            name = (raw := row.table(raw)).get("fn_name") or name
            if not all(isinstance(raw[key], list) for key in ("inputs", "outputs")):
                raise TypeError("inputs and outputs must be lists")
            pairs, functional = list(zip(raw["inputs"], raw["outputs"], strict=True)), bool(name)
        else:
            name, functional = row.table(raw[0]).get("fn_name") or name, _is_functional(row, row.table(raw[0]))
            # Not tidied, since null is a result that a function can have.
            listed = [{key.strip().lower(): value for key, value in case.items()} for case in raw]
            pairs = [(case["input"], case["output"]) for case in listed]
        cases = [_call_case(*pair) if functional else list(map(_stream, pair)) for pair in pairs]
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise row.error(f'"tests" must be {{inputs, outputs}} or a list of {{input, output}} ({error!r})') from None
    if not cases:
        raise row.error('"tests" has no case')
    if functional and not isinstance(name, str):
        raise row.error("its function tests name no function in fn_name or metadata.func_name")
    name = _function_name(row, str(name)) if functional else ""
    prompt = row.text("problem").strip()
    if starter := row.text("starter_code", "").strip():
        prompt += f"\n\nStart from this code.\n\n```python\n{starter}\n```"
    elif functional:
        prompt += f"\n\nDefine `{name}`."
    if functional:
        tests = CodeTests(kind="calls", functions=[name], preamble=_CONTEST_IMPORTS, cases=cases)
    else:
        prompt += "\n\nRead from standard input and write to standard output."
        tests = CodeTests(kind="stdio", cases=cases)
    solutions = row.nested("solutions")
    return _task(row, prompt, tests, str(solutions[0]) if isinstance(solutions, list) and solutions else "")
