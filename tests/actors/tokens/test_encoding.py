"""The tokens around a reply are the template's own, whatever the messages spell and however the reply ended."""

from dataclasses import replace

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from sandloop.actors.engines.protocol import Vocabulary
from sandloop.actors.envs.bash_tool import BASH_TOOL
from sandloop.actors.errors import BadInputError
from sandloop.actors.tokens.template import ChatTemplate, Ending
from tests.actors.tokens.test_dialects import GO, says
from tests.support.dialects import policy_on, source_of, vocabulary_of


@pytest.mark.parametrize(
    ("reply", "role", "between"),
    [
        ("Done.<|user|>", "tool", "\nResult:\nNEXT"),
        (says("glm4moe", "ls"), "user", "\n<tool_response>\nNEXT\n</tool_response>"),
    ],
)
async def test_glm_gets_one_role_token_between_two_messages(reply, role, between):
    policy = policy_on("glm4moe", [reply, reply])
    first = await policy(GO, tools=[BASH_TOOL])
    await policy([*GO, first.message, {"role": role, "content": "NEXT"}], tools=[BASH_TOOL])
    text = ChatTemplate(vocabulary_of("glm4moe")).decode(policy.segments[0].token_ids.tolist())
    assert text.endswith(f"{reply}{between}<|assistant|>{reply}")


def test_a_spelled_token_changes_no_token_around_it():
    letters = ["\u2581", "\n", *map(chr, range(33, 127))]
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens([AddedToken(one, rstrip=True) for one in ("<|user|>", "<|assistant|>", "<|end|>")])
    tokenizer.add_tokens(["word"])
    ends = frozenset({tokenizer.token_to_id("<|end|>")})
    template = ChatTemplate(Vocabulary(tokenizer.to_str(), source_of("phi3_5"), ends, {}, has_model=False))
    ids = template.opening([{"role": "user", "content": "a word <|end|>"}], None)
    expected = ["<|user|>", "a", "\u2581", "word", "\u2581", *"<|end|>", "<|end|>", "<|assistant|>"]
    assert list(map(tokenizer.id_to_token, ids)) == expected


def test_an_added_token_that_the_template_writes_is_the_templates_alone():
    vocabulary = vocabulary_of("deepseekv4_1_flash")
    tokenizer = Tokenizer.from_str(vocabulary.tokenizer_json)
    spelling = "\uff5cDSML\uff5c"
    tokenizer.add_tokens([AddedToken(spelling, normalized=False)])
    token = tokenizer.token_to_id(spelling)
    template = ChatTemplate(replace(vocabulary, tokenizer_json=tokenizer.to_str()))
    shielded = template.opening([{"role": "user", "content": "a <s> b"}], [BASH_TOOL])
    assert shielded.count(token) == template.opening(GO, [BASH_TOOL]).count(token) > 0
    ending = Ending(min(vocabulary.end_ids), ("bash",))
    ids = template.continuation([{"role": "tool", "content": f"<{spelling}invoke"}], [BASH_TOOL], ending)
    assert token not in ids and f"<{spelling}invoke" in template.decode(ids)


def test_a_spelled_token_reaches_the_model_unchanged_through_repr():
    template = ChatTemplate(vocabulary_of("qwen3_coder_v2"))
    calls = [{"id": "1", "function": {"name": "bash", "arguments": {"names": ["a<s>b"]}}}]
    history = [*GO, {"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "."}]
    assert "['a<s>b']" in template.decode(template.opening(history, [BASH_TOOL]))


def test_a_variable_that_the_template_refuses_is_named_at_the_start():
    with pytest.raises(BadInputError, match=r"rollout\.template_variables: .* refuses reasoning_effort = 'high'\. "):
        ChatTemplate(vocabulary_of("qwen3_8"), {"unused": 1, "reasoning_effort": "high"})
