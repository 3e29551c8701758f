"""The terminal's one tool: how the model asks for a command, how that is run, and what the model sees of it.

Between commands, these carry over: the folder and its stack, variables, functions, aliases, `$@`, `$?`, `$!`, `shopt`,
`pipefail`, `set -afCETP`, the umask, the soft `ulimit -c`, `-n` and `-s`, and traps of common signals and of `EXIT`.
These do not: `set -euxvn`, POSIX mode, `exec` redirections, traps of `ERR`, `DEBUG` and `RETURN`, a function named
`exit`, and redefinitions of `echo`, `trap`, `unset`, `unalias` or `builtin`.
"""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from sandloop.actors.engines.fences import FENCE, SHELLS
from sandloop.actors.records import Message
from sandloop.actors.sandboxes.protocol import CommandResult
from sandloop.actors.tokens.generate import Reply
from sandloop.actors.tokens.tool_calls import MalformedCallError, ToolCall, fenced_blocks

SUBMIT_MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
MAX_OBSERVATION = 10_000
_QUOTING = re.compile(r"['\\]|<<")
_LAST_JOB = re.compile(r"\$\$|\$!|\$\{!\}")
_HOW_TO_FENCE = """In place of a command, you may use one of these tools:
{tools}
To use one, start the block with its name, and give its arguments as JSON:
```{name}
{{"PARAMETER": "VALUE"}}
```"""

BASH_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a bash command. The folder, variables and functions carry over to the next one.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string", "description": "The command to run."}},
            "required": ["command"],
        },
    },
}


@dataclass(frozen=True)
class ActionFormat:
    """The wording for one way of giving commands."""

    tools: tuple[dict[str, Any], ...] | None
    observation_role: str
    how: str
    other_tools: tuple[dict[str, Any], ...] = ()
    """Those besides bash. Without tool calls, each is used by a fenced block that bears its name."""
    blocks: Literal["any", "alone", "none"] = "none"
    """Which fenced block is the action of a reply without a call: its first, one that is all of the reply, or none."""

    @property
    def system_prompt(self) -> str:
        return f"You work in a Linux shell. {self.how} When the task is done, run `echo {SUBMIT_MARKER}`."

    @property
    def other_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.other_tools]

    def with_tools(self, others: Sequence[dict[str, Any]]) -> "ActionFormat":
        return replace(self, tools=self.tools and (*self.tools, *others), other_tools=tuple(others))

    def with_blocks_too(self, opening: Sequence[Message]) -> "ActionFormat":
        """For a model that has tool calls and answers with a block, by itself or since the system prompt asks it to."""
        return replace(self, blocks="any" if f"{FENCE}bash" in str(opening[0]["content"]) else "alone")

    def opening(self, messages: Sequence[Message]) -> list[Message]:
        """With its system prompt, unless they have one. Tools that no template will describe are added to either."""
        if not messages or messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        if self.tools or not self.other_tools:
            return list(messages)
        described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.other_tools)
        how = _HOW_TO_FENCE.format(tools=described, name=self.other_names[0])
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{how}"}, *messages[1:]]


TOOLS = ActionFormat((BASH_TOOL,), "tool", "Call the bash tool to run a command.")
FENCED = ActionFormat(None, "user", "Reply with one command in a fenced block that starts with ```bash.", blocks="any")


def shows_a_block(opening: Sequence[Message]) -> bool:
    """Whether a task asks for fenced commands by itself, in its system prompt or by replies given as examples."""
    return any(one["role"] in ("system", "assistant") and f"{FENCE}bash" in str(one.get("content")) for one in opening)


def actions_in(reply: Reply, action_format: ActionFormat) -> list[str | ToolCall]:
    """At least one command or call of another tool, or `MalformedCallError`. Of fenced blocks, the first counts."""
    if reply.malformed:
        raise MalformedCallError(reply.malformed)
    others = action_format.other_names
    actions = [call if call.name in others else _command_of(call) for call in reply.tool_calls]
    if not actions and (action_format.blocks == "any" or (action_format.blocks == "alone" and _is_one_block(reply))):
        actions = _first_block(reply, others)
    if not actions:
        raise MalformedCallError("Your reply was cut off." if reply.truncated else "Your reply has no command.")
    if any(isinstance(action, str) and "\0" in action for action in actions):
        raise MalformedCallError("A command cannot contain a NUL character.")
    # A lone surrogate, which JSON can carry, could not be sent to the sandbox.
    return [action.encode(errors="replace").decode() if isinstance(action, str) else action for action in actions]


def _is_one_block(reply: Reply) -> bool:
    """A block among prose may be only an example. So may one that names no language."""
    text = reply.text.strip()
    blocks = fenced_blocks(text, unnamed="bash", cut_short=reply.truncated)
    return len(blocks) == 1 and bool(blocks[0].language) and text.startswith(FENCE) and text.endswith(FENCE)


def _first_block(reply: Reply, tool_names: Sequence[str]) -> list[str | ToolCall]:
    by_language = {name.lower(): name for name in tool_names}
    for block in fenced_blocks(reply.text, unnamed="bash", cut_short=reply.truncated):
        if block.closed and block.language in by_language:
            return [_call_in_block(by_language[block.language], block.text)]
        if block.closed and block.language in (*SHELLS, ""):
            return [block.text]
    return []


def _call_in_block(name: str, text: str) -> ToolCall:
    try:
        arguments = json.loads(text.strip() or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        raise MalformedCallError(f"The block for {name} is not valid JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise MalformedCallError(f"The block for {name} must hold a JSON object of its arguments.")
    return ToolCall(name, arguments)


def _command_of(call: ToolCall) -> str:
    if call.name != "bash":
        raise MalformedCallError(f"There is no tool named {call.name!r}.")
    command = call.arguments.get("command")
    if not isinstance(command, str):
        raise MalformedCallError('The bash tool needs a string named "command".')
    return command


def _as_one_line(script: str) -> str:
    """So that the line numbers in bash's messages are those of the agent's command."""
    lines = (line.strip() for line in script.splitlines())
    text = "\n".join(line for line in lines if line and not line.startswith("#"))
    return "$'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"


_RESUME = _as_one_line(Path(__file__).with_name("shell_state.sh").read_text())


def with_shell_state(command: str, start: str, last_exit_code: int = 0) -> str:
    """A script that runs the command, with its stderr merged into stdout. `start` is the first command's folder.

    Each command is a new bash, so that a timeout or `exit` costs nothing but that command. shell_state.sh carries the
    folder, variables and functions over, so that the commands behave as if one shell ran them all.
    """
    steps = (
        "exec 2>&1",
        f"__sandloop_folder={shlex.quote(start)}",
        f"eval {_RESUME}",
        f"__sandloop_return {last_exit_code}",
        f"builtin eval -- {shlex.quote(_with_last_job(command))}",
        '{ __sandloop_finish $? "$@"; } &>/dev/null',
    )
    return "; ".join(steps)


def _with_last_job(command: str) -> str:
    """A new bash cannot be given `$!`, so each `$!` gets the last job as its default.

    That stops at the first single quote, backslash or here-document, after which a `$!` could be mere text.
    """
    quoting = _QUOTING.search(command)
    end = quoting.start() if quoting else len(command)
    head = _LAST_JOB.sub(lambda found: "$$" if found[0] == "$$" else "${!:-$__sandloop_job}", command[:end])
    return head + command[end:]


def observation_of(result: CommandResult) -> str:
    """The output, without its middle if it is long, and the exit code."""
    text = shortened(result.text, result.dropped)
    shown = text.removesuffix("\n") if text else "(no output)"
    return f"{shown}\n(exit_code={result.exit_code})"


def shortened(text: str, dropped: int = 0) -> str:
    """`dropped` is how much of its middle is missing already."""
    if len(text) <= MAX_OBSERVATION:
        return text
    half = MAX_OBSERVATION // 2
    return f"{text[:half]}\n[{len(text) + dropped - MAX_OBSERVATION} characters left out]\n{text[-half:]}"
