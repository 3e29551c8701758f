"""How each family of models writes a tool call. A template gets the form that reads back what it renders.

A model can repeat one character for thousands of tokens, so no pattern here may backtrack.

These families use each form:
- `json`: Qwen2.5 and Qwen3.
- `xml`: Qwen3-Coder, Qwen3.5 and later, and Nemotron 3.
- `glm`: GLM-4.5 and later, and Laguna.
- `harmony`: gpt-oss. Like `llama`, which is for Llama 3.1 and 3.2, it has one call in a reply.
- `deepseek`: DeepSeek-V3, V3.1 and R1, whose templates do not describe the tools. `dsml` is for V4.1.
- Python calls: OLMo 3 Instruct, LFM2 and LFM2.5.

Gemma 1 to 3, Llama 3.0, Mistral 7B, OLMo 3 Think, DeepSeek-R1-Distill, Phi, Qwen2, SmolLM2 and Command R have no form,
and use fenced blocks. Replies are read as text, so a model that spells out one of its family's tags is taken to mean
it.
"""

import re
from dataclasses import replace

from sandloop.actors.tokens import call_bodies as bodies
from sandloop.actors.tokens.call_reader import CallForm, Region

_JSON = r'\s*+([{\[](?:"(?:\\.|[^"\\])*+"|[^"{}\[\]]++|(?1))*+[}\]])'
_BRACKET = "the bracket that closes its JSON"
_NAME = r"(?P<name>[^\s<>\[\]{}\"]{1,200}+)"


def _repeated(pattern: str) -> str:
    return rf"(?>\s*+{pattern})*+"


def _python(opens: str, closes: str) -> Region:
    body = rf"(?:{bodies.PYTHON_STRING}|[^\"'<]++)*+"
    return Region(re.escape(opens), body, re.escape(closes), bodies.python_calls, closes)


def _tagged(opens: str, tags: str, closes: str, ending: str) -> Region:
    body = _repeated(re.sub(r"\?P<\w+>", "?:", tags))
    return Region(opens, body, rf"\s*+{closes}", bodies.tagged_arguments, ending, tags)


# Qwen's models mix up their two forms, so both are read whichever the template has.
QWEN_JSON = CallForm(
    "json",
    starts=r"</?tool_call>|<function=(?=[^<>\n]++>\s*+<(?:parameter=|/function>))",
    regions=(
        Region("<tool_call>", _JSON, r"\s*+</tool_call>", bodies.json_call, "</tool_call>"),
        _tagged(
            # Qwen3-Coder often leaves the first tag out.
            r"(?:<tool_call>\s*+|(?<![^\n]))<function=(?P<name>[^<>\n]++)>",
            r"<parameter=(?P<key>[^<>\n]++)>\n?+(?P<value>.*?)\n?</parameter>",
            r"</function>\s*+</tool_call>",
            "</parameter> after each value, and then </function> and </tool_call>",
        ),
    ),
)
QWEN_XML = replace(QWEN_JSON, name="xml")

GLM = CallForm(
    "glm",
    starts="</?tool_call>",
    regions=(
        _tagged(
            rf"<tool_call>\s*+{_NAME}",
            r"<arg_key>(?P<key>[^<]++)</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>",
            "</tool_call>",
            "</arg_value> after each value, and then </tool_call>",
        ),
    ),
    ends={"<|observation|>": "<|observation|>"},
)

# The recipient may come before the channel or after it.
_HARMONY = r"(?:<\|channel\|>\w++)? ?to="
_HARMONY_REST = r"[^\n]{0,80}?<\|message\|>"
HARMONY = CallForm(
    "harmony",
    starts=rf"{_HARMONY}(?=[^\n]{{0,200}}?<\|message\|>)",
    regions=(Region(rf"{_HARMONY}(?:functions\.)?{_NAME}{_HARMONY_REST}", _JSON, "", bodies.json_arguments, _BRACKET),),
    ends={"<|call|>": "<|call|>"},
)


def _deepseek(words: str) -> str:
    """Its tokens have a wide bar at each end, and a low block for each space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALL = _deepseek("tool call begin")
_SEPARATOR = _deepseek("tool sep")
_CALL_END = _deepseek("tool call end")
DEEPSEEK = CallForm(
    "deepseek",
    starts=_CALL,
    wrapper=_deepseek("tool calls begin"),
    regions=(
        Region(rf"{_CALL}{_NAME}{_SEPARATOR}", _JSON, rf"\s*+{_CALL_END}", bodies.json_arguments, _CALL_END),
        Region(
            rf"{_CALL}function{_SEPARATOR}{_NAME}\s*+```json",
            _JSON,
            rf"\s*+```\s*+{_CALL_END}",
            bodies.json_arguments,
            f"``` and {_CALL_END}",
        ),
    ),
)

_DSML = "\uff5cDSML\uff5c"
DEEPSEEK_DSML = CallForm(
    "dsml",
    starts=f"<{_DSML} ?invoke",
    wrapper=f"<{_DSML} ?(?:function_|tool_)?calls>",
    regions=(
        Region(
            f'<{_DSML} ?invoke name="{_NAME}">',
            _repeated(bodies.DSML_PARAMETER),
            rf"\s*+</{_DSML} ?invoke>",
            bodies.dsml_arguments,
            "a closing tag for each parameter, and then one for invoke",
        ),
    ),
)

# Nothing but its place marks a call: JSON further down in a reply is only being quoted.
_TYPE = r'(?:"type":\s*+"function",\s*+)?'
_ARGUMENTS = r'"(?:parameters|arguments)"'
_NAME_FIRST = rf'"name":\s*+"[^"\n]*+",\s*+{_TYPE}{_ARGUMENTS}'
_LLAMA_CALL = rf'(?=\s*+\{{\s*+{_TYPE}(?:{_NAME_FIRST}|{_ARGUMENTS}:[\s\S]*?"name"))'
_LLAMA_TAG = rf"<function={_NAME}>"
LLAMA = CallForm(
    "llama",
    starts=rf"\A(?:\s*+\[)?{_LLAMA_CALL}|<\|python_tag\|>|<function=(?=[^<>\n]++>\s*+\{{)",
    regions=(
        Region(rf"\G\s*+[;,]?{_LLAMA_CALL}|<\|python_tag\|>", _JSON, "", bodies.json_call, _BRACKET),
        Region(rf"\G\s*+{_LLAMA_TAG}", _JSON, r"\s*+</function>", bodies.json_arguments, "</function>"),
    ),
    stray=rf"(?=\{{\s*+{_TYPE}(?:{_NAME_FIRST}|{_ARGUMENTS}:))",
    ends={"<|eom_id|>": "<|eot_id|>"},
)

MISTRAL = CallForm(
    "mistral",
    starts=r"\[TOOL_CALLS\]",
    regions=(
        Region(rf"\[TOOL_CALLS\]\s*+{_NAME}(?:\[CALL_ID\]\w*+)?\[ARGS\]", _JSON, "", bodies.json_arguments, _BRACKET),
        Region(r"\[TOOL_CALLS\](?=\s*+\[)", _JSON, "", bodies.json_calls, _BRACKET),
    ),
)

_QUOTE = re.escape(bodies.GEMMA_QUOTE)
GEMMA = CallForm(
    "gemma",
    starts=r"<\|tool_call>",
    regions=(
        Region(
            rf"<\|tool_call>call:{_NAME}",
            rf"(?>{_QUOTE}.*?{_QUOTE}|[^<]++)*+",
            r"<tool_call\|>",
            bodies.gemma_arguments,
            "<tool_call|>",
        ),
    ),
    ends={"<|tool_response>": "<|tool_response>"},
)

OLMO = CallForm("olmo", starts="<function_calls>", regions=(_python("<function_calls>", "</function_calls>"),))

LFM = CallForm("lfm", starts=r"<\|tool_call_start\|>", regions=(_python("<|tool_call_start|>", "<|tool_call_end|>"),))

MUSE = CallForm(
    "muse",
    starts="<atem:invoke",
    wrapper="<atem:function_calls>",
    regions=(
        _tagged(
            f'<atem:invoke name="{_NAME}">',
            r'<atem:parameter name="(?P<key>[^"\n]++)">(?P<value>.*?)</atem:parameter>',
            "</atem:invoke>",
            "</atem:parameter> after each value, and then </atem:invoke>",
        ),
    ),
)

_INKLING = r"(?<![\w.-])[\w.-]*+<\|content_invoke_tool_json\|>"
INKLING = CallForm("inkling", starts=_INKLING, regions=(Region(_INKLING, _JSON, "", bodies.json_call, _BRACKET),))

CALL_FORMS = (QWEN_JSON, GLM, HARMONY, DEEPSEEK, DEEPSEEK_DSML, LLAMA, MISTRAL, GEMMA, OLMO, LFM, MUSE, INKLING)
