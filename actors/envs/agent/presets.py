"""How each known agent is started so that it calls the gateway and nothing else, and never asks a question."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from sandloop.actors.envs.agent import codex_package
from sandloop.actors.envs.agent.installation import NativeFiles
from sandloop.actors.gateway.session import UNTRAINED_MODEL

MODEL = "policy"
_PROMPT = "You work in a Linux shell. Run commands with your tool until the task is done."
# Agents give up on a reply after minutes, which a busy engine can take.
_DAY_MS = 86_400_000
# Besides its tools, opencode asks about paths outside the work folder and about a call that is repeated.
_ONLY_BASH = {"*": "deny", "bash": "allow", "external_directory": "allow", "doom_loop": "allow"}


@dataclass(frozen=True)
class Invocation:
    """The arguments and the environment variables with which an agent's program is started."""

    arguments: str
    """In bash. The instruction is on stdin."""
    variables: dict[str, str]


@dataclass(frozen=True)
class Preset:
    """An agent that `env.agent` can name: its program, the command that installs it, and how it is started."""

    program: str
    install: str
    invocation: Callable[[bool], Invocation]
    """Takes `env.slim_agent`."""
    own_files: tuple[str, ...]
    """Where in the home it keeps its sessions, logs and settings, which differ in every run and are not its work."""
    native_files: NativeFiles | None = None
    """For a program on `PATH` that only starts another."""
    cut_reply_error: str | None = None
    """What it says as it gives up after a reply that was cut off, if it does."""


def _opencode(slim: bool) -> Invocation:
    options = {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "{env:OPENAI_API_KEY}", "timeout": _DAY_MS}
    models: dict[str, object] = {MODEL: {}, UNTRAINED_MODEL: {}}
    agents = {"title": {"disable": True}, "compaction": {"model": f"sandloop/{UNTRAINED_MODEL}"}}
    config = {
        "provider": {"sandloop": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": models}},
        "model": f"sandloop/{MODEL}",
        "small_model": f"sandloop/{UNTRAINED_MODEL}",
        "permission": _ONLY_BASH if slim else {"*": "allow", "question": "deny"},
        "agent": agents | ({"build": {"prompt": _PROMPT}} if slim else {}),
        "compaction": {"auto": not slim},
    }
    quiet = {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_AUTOUPDATE": "1"}
    return Invocation("run", {"OPENCODE_CONFIG_CONTENT": json.dumps(config), **quiet})


def _claude_code(slim: bool) -> Invocation:
    # Tools are allowed by name, because the flag that skips every permission is refused to root.
    tools = "Bash" if slim else "Bash,Read,Edit,Write,Glob,Grep,Agent"
    variables = {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": UNTRAINED_MODEL,
        "CLAUDE_CODE_SUBAGENT_MODEL": MODEL,
        "API_TIMEOUT_MS": str(_DAY_MS),
        "DISABLE_COMPACT": "1" if slim else "0",
    }
    arguments = f"-p --model {MODEL} --allowedTools {tools}"
    if slim:
        arguments += f" --bare --tools Bash --system-prompt '{_PROMPT}'"
    return Invocation(arguments, variables)


def _mini_swe_agent(slim: bool) -> Invocation:
    variables = {
        "MSWEA_CONFIGURED": "true",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    settings = f"-c mini.yaml -c model.model_kwargs.timeout={_DAY_MS // 1000}"
    if slim:
        submit = "Then run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
        settings += f" -c 'agent.system_template={_PROMPT} {submit}' -c 'agent.instance_template={{{{task}}}}'"
    return Invocation(f'-m openai/{MODEL} -t "$(cat)" -y --exit-immediately {settings}', variables)


def _codex(slim: bool) -> Invocation:
    """Codex does not read `~/.codex/config.toml` here, so other settings need `env.command`.

    It does not know the run's limit on tokens, and summarises only near 272,000, so it ends when its context is full.
    When slim, its tools are `exec_command` and `write_stdin`, and `apply_patch` is a shell command. Its native program
    needs neither Node nor a matching libc in the image.
    """
    settings: dict[str, object] = {
        "model_provider": "sandloop",
        "model_providers.sandloop.name": "sandloop",
        "model_providers.sandloop.env_key": "OPENAI_API_KEY",
        # The gateway's signs of life are comments, which Codex does not count.
        "model_providers.sandloop.stream_idle_timeout_ms": _DAY_MS,
        # In an outage it must give up, which leads to a replay. Waiting on would use up the policy's time.
        "features.unbounded_connection_retries": False,
        # A login shell would replace the task's PATH.
        "allow_login_shell": False,
        "features.shell_snapshot": False,
        "tools.experimental_request_user_input.enabled": False,
        # The rest would call its maker, or leave a process behind.
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "feedback.enabled": False,
        "features.plugins": False,
        "features.apps": False,
        "features.daemon_auto_start": False,
    }
    if slim:
        settings |= {
            "instructions": _PROMPT,
            "include_permissions_instructions": False,
            "include_environment_context": False,
            "skills.bundled.enabled": False,
            "features.goals": False,
            "features.multi_agent": False,
            "features.view_image": False,
        }
    # Its own sandbox is off, since it runs in ours. So is a settings file, which the policy could write.
    words = ["exec", "--dangerously-bypass-approvals-and-sandbox", "--ignore-user-config", "--skip-git-repo-check"]
    words += ["--model", MODEL]
    for name, value in settings.items():
        words += ["-c", f"{name}={json.dumps(value)}"]
    return Invocation(f'{shlex.join(words)} -c "model_providers.sandloop.base_url=$OPENAI_BASE_URL" -', {})


PRESETS = {
    # With the default `sandbox.memory` of 2 GB, garbage collection triples the CPU that opencode needs to start.
    "opencode": Preset("opencode", "npm install -g opencode-ai", _opencode, (".local/*/opencode", ".config/opencode")),
    "claude-code": Preset(
        "claude", "npm install -g @anthropic-ai/claude-code", _claude_code, (".claude", ".claude.json*")
    ),
    "mini-swe-agent": Preset("mini", "pipx install mini-swe-agent", _mini_swe_agent, (".config/mini-swe-agent",)),
    "codex": Preset(
        "codex",
        "npm install -g @openai/codex",
        _codex,
        (".codex",),
        native_files=codex_package.native_files,
        cut_reply_error="Incomplete response returned, reason: max_output_tokens",
    ),
}
