"""What comes out of a sandbox: framed output, rewards and a code answer's values. And the image that goes in."""

import asyncio
import json
import math
import socket
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandloop.actors.envs.code.objects import Objects
from sandloop.actors.envs.code.values import Codec
from sandloop.actors.envs.grading.run import SeveralRewardsError, parse_reward
from sandloop.actors.errors import NoRewardError
from sandloop.actors.images.names import pull_for, qualified
from sandloop.actors.recovery.replay import Command, Scripts
from sandloop.actors.sandboxes.hosted.scripts import Run
from sandloop.actors.sandboxes.local.channel import Channel
from sandloop.actors.sandboxes.protocol import CommandResult
from tests.properties.strategies import damaged, examples, mixtures, names

results = st.builds(CommandResult, st.integers(0, 255), st.binary(max_size=40), st.binary(max_size=40))


def command_for(result):
    stdout, stderr = ("".join(f"\\x{byte:02x}" for byte in data) for data in (result.stdout, result.stderr))
    return f"printf '{stdout}'; printf '{stderr}' >&2; exit {result.exit_code}"


def bash(script, folder):
    variables = {"PATH": "/usr/bin:/bin", "HOME": str(folder), "TMPDIR": str(folder)}
    done = subprocess.run(["bash", "-c", script], cwd=folder, env=variables, capture_output=True, check=False)
    return CommandResult(done.returncode, done.stdout, done.stderr)


@examples(10)
@given(results, st.integers(2, 50))
def test_a_hosted_command_gives_the_ends_of_its_output_or_no_result_at_all(tmp_path, result, limit):
    def kept(data):
        return data if len(data) <= limit else data[: limit // 2] + data[limit // 2 - limit :]

    run = Run(command_for(result), str(tmp_path), [], 60, limit)
    printed = bash(run.script, tmp_path).text.rstrip()
    dropped = sum(len(data) - len(kept(data)) for data in (result.stdout, result.stderr))
    expected = CommandResult(result.exit_code, kept(result.stdout), kept(result.stderr), False, dropped)
    assert run.result(printed) == run.result(f"banner\n{printed}\n$ ".replace("\n", "\r\n")) == expected
    for at in range(len(printed)):
        assert run.result(printed[:at]) is None
        assert run.result(f"{printed[:at]}é{printed[at + 1 :]}") is None


@pytest.mark.parametrize("bash_4", ["", "unset EPOCHREALTIME\n"], ids=["bash 5", "bash 4"])
def test_a_commands_time_leaves_out_a_slow_digest(tmp_path, bash_4):
    (tmp_path / "find").write_text("#!/bin/sh\nsleep 0.5")
    (tmp_path / "find").chmod(0o755)
    scripts = Scripts([])
    script = f"{bash_4}PATH=$PWD:$PATH\n" + scripts.with_digest(Command("sleep 0.1", 60, {}, 4096), first=True)
    run = Run(script, str(tmp_path), [], 60, 4096)
    whole = run.result(bash(bash_4 + run.script, tmp_path).text)
    own, _ = scripts.split(whole)
    assert 0.09 <= own.seconds <= whole.seconds - 0.4


@examples(30)
@given(st.lists(results, min_size=1, max_size=4), st.integers(1, 100), st.randoms(use_true_random=False))
def test_local_replies_reach_their_callers_in_any_order_and_any_pieces(sent, piece, draw):
    frames = [
        struct.pack("<IBiIIQd", number, 0, one.exit_code, len(one.stdout), len(one.stderr), 0, 0.5)
        + one.stdout
        + one.stderr
        for number, one in enumerate(sent, start=1)
    ]
    stream = b"".join(draw.sample(frames, len(frames)))

    async def received(connection):
        channel = await Channel.open(connection)
        calls = asyncio.gather(*(channel.run("true", timeout=1) for _ in sent))
        await asyncio.sleep(0)
        for at in range(0, len(stream), piece):
            channel.data_received(stream[at : at + piece])
        channel.close()
        return await calls

    ours, theirs = socket.socketpair()
    with theirs:
        assert asyncio.run(received(ours)) == sent


@examples(10)
@given(st.lists(results, min_size=1, max_size=3))
def test_a_replay_tells_its_commands_results_apart_and_from_the_digest(tmp_path, expected):
    scripts, commands = Scripts([]), [Command(command_for(result), 60, {}, 4096) for result in expected]
    (tmp_path / ".sandloop-start").touch()
    batch, _ = scripts.split(bash(scripts.batch_with_digest(commands, first=False), tmp_path))
    assert scripts.results_of(batch) == expected
    alone, digest = scripts.split(bash(scripts.with_digest(commands[0], first=False), tmp_path))
    assert CommandResult(alone.exit_code, alone.stdout, alone.stderr) == expected[0] and len(digest) == 32


@examples(60)
@given(
    st.floats(-2, 2) | st.integers(-2, 2),
    st.sampled_from([None, "{}", '{{"score": {}}}', '{{"other": 5, "reward": {}}}']),
    st.sampled_from(["", "\n", " \r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_reward_is_its_number(number, form, end, encoding):
    content = ((form or "{}").format(number) + end).encode(encoding)
    assert parse_reward("reward.json" if form else "reward.txt", content) == number


@examples(100)
@given(
    mixtures("1", "-", "e999", "9" * 400, "NaN", "inf", "null", "[" * 5000, '{"reward":', "}", size=4).map(str.encode)
    | damaged(b'{"reward": 0.5, "a": 1}')
)
def test_any_file_is_a_finite_reward_or_no_reward(content):
    for name in ("reward.txt", "reward.json"):
        try:
            assert math.isfinite(parse_reward(name, content))
        except (NoRewardError, SeveralRewardsError) as error:
            assert name in str(error)


hashable = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
hashable |= st.binary(max_size=3) | st.complex_numbers(allow_nan=False) | st.sampled_from(["dict", "opaque"])


def collections(inner):
    listed, distinct = st.lists(inner, max_size=3), st.frozensets(hashable, max_size=3)
    return listed | listed.map(tuple) | distinct | distinct.map(set) | st.dictionaries(hashable, inner, max_size=3)


@examples(60)
@given(st.recursive(hashable, collections, max_leaves=5))
def test_plain_data_crosses_from_an_answer_to_its_tests_unchanged(value):
    answer, tests = (Codec(Objects(None, {"__name__": "side"}, holds_tests)) for holds_tests in (False, True))
    crossed = tests.decode(json.loads(json.dumps(answer.encode(value))))
    assert crossed == value and type(crossed) is type(value)


@pytest.mark.parametrize("registry", [None, "docker.io", "localhost", "host:5000", "docker.io.example.org"])
@examples(15)
@given(st.lists(names, min_size=1, max_size=3), st.sampled_from(["", ":3.12", "@sha256:ab"]))
def test_an_images_registry_is_found_by_dockers_rule(monkeypatch, registry, path, version):
    monkeypatch.setenv("DOCKERHUB_USERNAME", "user")
    monkeypatch.setenv("DOCKER_PAT", "secret")
    image = "/".join([registry, *path] if registry else path) + version
    on_the_hub = "library/" * (len(path) == 1) + image
    assert qualified(image) == (image if registry else f"docker.io/{on_the_hub}")
    assert pull_for(image, "https://mirror.test/").name == (image if registry else f"mirror.test/{on_the_hub}")
    assert bool(pull_for(image, None).credentials) == (registry in (None, "docker.io"))
