"""Every chat template in the trl wheel, against what transformers makes of the same messages.

The model's part is played by the template itself: each reply is the text that it writes for an assistant's message.
"""

import json
import re
from dataclasses import dataclass
from os.path import commonprefix

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from sandloop.actors.envs.bash_tool import FENCED, actions_in
from sandloop.actors.tokens.tool_calls import ToolCall, with_declared_types
from tests.support.dialects import DEEPSEEK_END, TEMPLATES, policy_on, vocabulary_of

# Without the versions that trl has changed for supervised training, which go the same way.
FENCED_TEMPLATES = {
    "has no tool calls": """cohere cohere2 gemma gemma3 idefics2 idefics3 lfm2 lfm2_v3 llama3 llama3_1_v2 llava_next
        mistral mistral_v3 olmo3_think olmo3_think_v2 olmo3_think_v3 phi3 phi3_5 phi4 phi4_mini phi4_mini_reasoning
        qwen2 qwen2_5_vl qwen2_base smollm2 smolvlm smolvlm_v2""",
    "leaves tool calls out": "deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3_v3",
    "fails on a tool call": "mistral_v2",
    "writes tool calls in a way that cannot be read back": "lfm2_2_5 lfm2_2_5_v2 lfm2_2_5_vl_v2",
}
WHY_FENCED = {name: why for why, names in FENCED_TEMPLATES.items() for name in names.split()}
WITH_FENCES = [name for name in TEMPLATES if name.removesuffix("_training") in WHY_FENCED]
WITH_CALLS = [name for name in TEMPLATES if name not in WITH_FENCES]
ONE_CALL_A_REPLY = ("llama", "gptoss")
TURN_ENDS = f"""<|im_end|> <|endoftext|> <|observation|> <|user|> <|call|> <|return|> <|eot_id|> </s> <turn|>
    <|tool_response> <|eot|> </assistant> <|content_model_end_sampling|> {DEEPSEEK_END}""".split()

PROPERTIES = {"command": {"type": "string", "description": "It."}, "wait": {"type": "array", "description": "For."}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["command"]}
TOOLS = [{"type": "function", "function": {"name": "run_it", "description": "Runs it.", "parameters": PARAMETERS}}]
CALLS = [
    ToolCall("run_it", {"command": "    cat <<'E' > \"a b\"\n{é: [1]}\\n\nE\n"}),
    ToolCall("run_it", {"command": "123", "wait": [1, None, "x"]}),
]
THOUGHT = "Not this:\n```bash\nrm -r .\n```\nI will look."
THINKING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
SYSTEM = {"role": "system", "content": "Be brief."}


def user(text):
    return {"role": "user", "content": text}


@dataclass
class Turn:
    """A reply, and the messages that follow it."""

    text: str
    calls: list[ToolCall]
    following: list[dict]


class Reference:
    """Renders with transformers, and gives each template its messages in the form that its model card shows."""

    def __init__(self, name, tools):
        vocabulary = vocabulary_of(name)
        self._name = name
        self._tools = tools
        self._source = vocabulary.chat_template
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(vocabulary.tokenizer_json), **vocabulary.special_tokens
        )

    def text(self, messages, goes_on=True):
        if self._name.removesuffix("_training") in ("gemma", "mistral_v3"):
            messages = [user(f"{messages[0]['content']}\n\n{messages[1]['content']}"), *messages[2:]]
        if re.fullmatch("(idefics.|llava_next|smolvlm)(_training)?", self._name):
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        return self.tokenizer.apply_chat_template(
            messages, self._tools, chat_template=self._source, add_generation_prompt=goes_on, tokenize=False
        )

    def messages_of(self, turn, number, thinking):
        as_text = re.fullmatch(r"deepseekv3(_v\d)?", self._name)
        calls = []
        for index, call in enumerate(turn.calls):
            function = {"name": call.name, "arguments": call.arguments}
            if as_text:
                function["arguments"] = json.dumps(call.arguments, ensure_ascii=False)
            calls.append({"id": f"abcdefg{number}{index}", "type": "function", "function": function})
        reply = {"role": "assistant", "content": turn.text, **thinking} | ({"tool_calls": calls} if calls else {})
        answered = [{"tool_call_id": call["id"], "name": "run_it"} for call in calls] or [{}]
        return [reply, *(message | ids for message, ids in zip(turn.following, answered, strict=True))]

    def play(self, opening, turns):
        """For each turn: what the model writes, up to its end token or its fence, and what the template adds."""
        history = list(opening)
        for number, turn in enumerate(turns):
            yield self._exchange(history, turn, number)
            history += self.messages_of(turn, number, {})

    def _exchange(self, history, turn, number):
        def since(messages, goes_on=True):
            return self.text(history + messages, goes_on).partition(history[-1]["content"])[2]

        prompt = since([])
        for thinking in (THINKING, {}):  # A prompt may switch reasoning off.
            messages = self.messages_of(turn, number, thinking)
            whole = since(messages)
            # Many templates drop a reply's reasoning once the user has spoken again.
            written = whole if turn.calls else since(messages[:1], goes_on=False)
            if written.startswith(prompt):
                reply = written.removeprefix(prompt)
                break
        else:
            shared = re.sub(r"<[^>]*$", "", commonprefix([prompt, written]))  # noqa: RUF071
            reply = written.removeprefix(shared)
        if prompt.rstrip().endswith("<think>") and "</think>" not in reply:
            reply = f"{THOUGHT}\n</think>{reply}"
        if self._tools is None:
            return "".join(reply.rpartition(turn.text)[:2]), whole.rpartition(turn.text)[2]
        if self._name.startswith("gptoss") and not turn.calls:
            # Its template writes another token than the model, once a turn is past.
            return reply, whole.partition(f"{turn.text}<|end|>")[2]
        ends = "|".join(map(re.escape, TURN_ENDS))
        last_words = "" if turn.calls else turn.text
        ended = re.match(f".*?{last_words}.*?({ends})", whole[len(commonprefix([prompt, whole])) :], re.DOTALL)  # noqa: RUF071
        return re.split(ends, reply)[0] + ended[1], ended.string[ended.end() :]


async def converse(name, tools, turns):
    """Plays the turns with a real policy, checks its tokens and masks, and returns each reply with its raw text."""
    reference = Reference(name, tools)
    opening = [SYSTEM, user("What is here?")]
    exchanges = list(reference.play(opening, turns))
    policy = policy_on(name, [reply for reply, _ in exchanges])
    assert policy.has_tools == bool(tools)
    messages = list(opening)
    replies = []
    for turn in turns:
        replies.append(await policy(messages, tools=tools, stop_after_block=not tools, for_lack_of_tools=not tools))
        messages += [replies[-1].message, *turn.following]

    (segment,) = policy.segments
    first = reference.text(opening)
    if tools and name.startswith("deepseekv3"):  # These leave it to the system prompt to describe the tools.
        shown = reference.tokenizer.decode(segment.token_ids[: segment.replies[0].start])
        described = re.search(r"Be brief\.(.*)<\uff5cUser", shown, re.DOTALL)[1]
        assert json.dumps(TOOLS[0]["function"]) in described and "<\uff5ctool\u2581sep\uff5c>" in described
        first = first.replace("Be brief.", f"Be brief.{described}")
    pieces = [first, *(piece for exchange in exchanges for piece in exchange)][:-1]
    assert reference.tokenizer.decode(segment.token_ids) == "".join(pieces)
    encoded = [reference.tokenizer.encode(piece, add_special_tokens=False) for piece in pieces]
    assert segment.token_ids.tolist() == [token for ids in encoded for token in ids]
    assert segment.loss_mask.tolist() == [index % 2 == 1 for index, ids in enumerate(encoded) for _ in ids]
    for reply, (written, _) in zip(replies, exchanges, strict=True):
        # DiffusionGemma's template leaves it to the model to write the turn's header again after a result.
        header = "<|turn>model\n<|channel>thought\n" if written.startswith("<|turn>") else ""
        assert reply.reasoning == (header + THOUGHT if THOUGHT in written else "") and not reply.malformed
    return replies


def test_the_manual_counts_the_templates_rightly(request):
    manual = (request.config.rootpath / "docs/models.md").read_text()
    assert f"Of the {len(TEMPLATES)} chat templates" in manual
    assert f"{len(WITH_CALLS)} pass" in manual and f"other {len(WITH_FENCES)} " in manual


@pytest.mark.parametrize("name", WITH_CALLS)
async def test_reasoning_two_calls_their_results_and_further_turns_make_the_round_trip(name, caplog):
    results = [{"role": "tool", "content": text} for text in ("first output", "second output")]
    turns = [Turn("", CALLS, results)]
    if name.startswith(ONE_CALL_A_REPLY):
        turns = [Turn("", [call], [result]) for call, result in zip(CALLS, results, strict=True)]
    turns += [Turn("Two files.", [], [user("Which ones?")]), Turn("These.", [], [user("Thanks.")])]
    replies = await converse(name, TOOLS, turns)
    for turn, reply in zip(turns, replies, strict=True):
        assert [with_declared_types(call, TOOLS) for call in reply.tool_calls] == turn.calls
        assert reply.prose.strip() == turn.text
    assert not caplog.messages


@pytest.mark.parametrize("name", WITH_FENCES)
async def test_a_template_that_fails_the_proof_gets_fenced_blocks_and_one_message(name, caplog):
    commands = ["ls", "cat a", "pwd"]
    turns = [Turn(f"```bash\n{command}\n```", [], [user(f"output {n}")]) for n, command in enumerate(commands)]
    replies = await converse(name, None, turns)
    assert [actions_in(reply, FENCED) for reply in replies] == [[command] for command in commands]
    (message,) = caplog.messages
    assert WHY_FENCED[name.removesuffix("_training")] in message and "fenced blocks" in message
