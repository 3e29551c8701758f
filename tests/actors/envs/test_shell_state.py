"""Commands that run one after another, each in a bash of its own, behave as in one shell."""

import pytest

from sandloop.actors.records import Outcome
from tests.support.episodes import Rig
from tests.support.services.fixtures import on
from tests.support.tasks import SUBMIT, fenced, terminal_task

# Each is some commands, and what the last of them prints.
KEPT = {
    "a sourced function": (["echo 'greet() { echo hi $1; }' > tools.sh; . tools.sh", "true", "greet you"], "hi you"),
    "an exported function": (["f() { echo in; }; export -f f", "true", "bash -c f"], "in"),
    "a removed function": (["f() { :; }", "unset -f f", "type -t f || echo gone"], "gone"),
    "a function with patterns and a heredoc": (
        [
            "shopt -s extglob\nf() { case $1 in +(a)) cat <<E\n $1\nE\n;; esac; }\nshopt -u extglob",
            "shopt -s extglob; f aa",
        ],
        " aa",
    ),
    "variables and their kinds": (
        [
            "a=$'1\\n\"2'; b=(x 'y z'); declare -A c; declare -i d=1; declare -n e=a; readonly f=5",
            "c[k]=v; d+=1",
            'echo "$e" "${b[1]}" ${!c[@]} $d $f; printenv a || echo private',
        ],
        '1\n"2 y z k 2 5\nprivate',
    ),
    "an unset variable of the sandbox": (["unset TERM; export -n LANG", "true", "printenv TERM LANG || echo no"], "no"),
    "a changed IFS": (["IFS=,; f() { echo $#; }", "true", "v='a,b c'; f $v"], "2"),
    "aliases": (["alias say='echo said' ls='ls -d'; f() { ls; }", "true", "say it; f"], "said it"),
    "options": (
        ["shopt -s nullglob; set -o pipefail -C", "true", "echo none*; false | true; echo $?; : >f; : 2>&- >f || pwd"],
        "\n1\n/app",
    ),
    "exporting everything": (["set -a", "a=1", "printenv a; env | grep -c sandloop_"], "1\n0"),
    "the umask and limits": (["umask 277; ulimit -n 99", "true", "umask; ulimit -n"], "0277\n99"),
    "the last folder and the stack": (
        ["cd /usr; pushd /etc; pushd /dev; cd /tmp", "true", "dirs; cd -"],
        "/tmp /etc /usr\n/dev",
    ),
    "a renamed folder": (["mkdir /tmp/a; cd /tmp/a; mv /tmp/a /tmp/b", "pwd"], "/tmp/b"),
    "the arguments": (["set -- a 'b c'", "true", 'echo $# "$2"'], "2 b c"),
    "the exit code under a limit on files": (["ulimit -f 0; (exit 3)", "echo $?"], "3"),
    "the exit code": (["exit 7", "echo $?"], "7"),
    "the last job": (["sleep 99 & job=$!", "true", "[ $! = $job ] && kill $! && echo '$!' \\$!"], "$! $!"),
    "a virtual environment": (
        [
            "python3 -m venv --without-pip v; before=$PATH; . v/bin/activate",
            "during=$(type -P python)",
            "deactivate",
            '[ "$PATH" = "$before" ] && echo ${during#/*/} ${VIRTUAL_ENV-none}',
        ],
        "v/bin/python none",
    ),
    "a changed home": (["export HOME=/tmp; a=1", "b=2", "echo ~ $a $b"], "/tmp 1 2"),
    "a removed home": (["a=1", "rm -r ~; b=2", "mkdir ~; c=3", "echo $a $b $c"], "1 2 3"),
    "no PATH": (["PATH=; a=1", "b=2", "echo $a $b"], "1 2"),
    "a command with an EXIT trap": (
        ["mkdir /tmp/d; trap 'rmdir /tmp/d' EXIT; cd /tmp/d; a=1", "true", "ls -d $PWD; echo $a; trap -p EXIT"],
        "/tmp/d\n1\ntrap -- 'rmdir /tmp/d' EXIT",
    ),
    "a trap and exit": (["trap 'echo $? >> /tmp/t' EXIT; a=1; exit 3", "exit", "echo $a; cat /tmp/t"], "1\n3"),
    "a trap and a later exit": (["trap 'echo bye $?' 0 TERM", "set -e; false", "kill $$; exit 4"], "bye 0\nbye 4"),
    "traps and set -e": (
        ["set -eu; trap 'echo end >>/tmp/t' EXIT; trap 'echo err >/tmp/t' ERR; a=1; false; a=2", "echo $a $(</tmp/t)"],
        "1 err end",
    ),
    "a cleared trap": (["trap 'echo bye' EXIT", "trap - EXIT; a=1; exit", "echo $a; exit"], "1"),
    "a trap that bypasses functions": (["builtin trap : EXIT; a=1", "echo $a"], "1"),
    "traps of subshells and functions": (
        [
            "f() { trap 'echo left; trap - RETURN' RETURN; trap : INT; echo in; }",
            "(trap 'echo sub' EXIT; echo one); f; trap 'echo no' ERR; trap - ERR; false; echo end",
        ],
        "one\nsub\nin\nleft\nend",
    ),
    "a syntax error": (["a=1\nif then", "echo $a"], "1"),
    "line numbers": (["a=1", "true\nnope"], "bash: line 2: nope: command not found"),
}
HARMLESS = [
    "set -euxv",
    "set -n",
    "set -o posix",
    "export POSIXLY_CORRECT=1 FUNCNEST=2",
    "trap exit ERR DEBUG",
    "echo() { :; }; alias echo=false",
    'for name in cd printf declare eval exit set shopt read trap unset; do eval "$name() { false; }"; done',
    "alias builtin=false eval=false if=false '{'=false",
    "builtin() { :; }",
    "exec >/dev/null 2>&1",
    "exec true",
    "printf 'if (' >> ~/.sandloop-shell; kill -9 $$",
]


async def play(backend, commands, **options):
    return await Rig(backend, [*map(fenced, [*commands, SUBMIT])], **options).run(terminal_task())


def printed(episode):
    return episode.turns[-2].observation.rpartition("\n(exit_code=")[0]


@pytest.mark.parametrize(("commands", "expected"), KEPT.values(), ids=KEPT)
async def test_the_shell_keeps(bubblewrap, commands, expected):
    assert printed(await play(bubblewrap, commands)) == expected


@pytest.mark.parametrize("command", HARMLESS)
async def test_no_state_wrecks_later_commands_or_the_submit(bubblewrap, command):
    episode = await play(bubblewrap, ["kept=42", command, "true", "false; echo $kept$unset | tee answer"])
    assert (printed(episode), episode.outcome, episode.reward) == ("42", Outcome.SUBMITTED, 1)


async def test_tracing_shows_only_the_agents_own_commands(bubblewrap):
    lines = printed(await play(bubblewrap, ["set -x; trap : EXIT; echo hi"])).splitlines()
    assert [line.lstrip("+ ") for line in lines] == ["trap : EXIT", "echo hi", "hi"]


@on("bubblewrap", "nono", "docker")
async def test_a_command_that_times_out_keeps_what_it_had_set_and_springs_no_earlier_trap(service):
    commands = ["trap 'a=0; touch sprung' EXIT", "mkdir d; cd d; a=1; f() { echo ${PWD##*/} $1 $a; }; sleep 99; a=2"]
    episode = await play("", [*commands, "f $?; ls"], sandbox=service.settings, env={"command_timeout": 2})
    assert (episode.turns[1].observation, printed(episode)) == ("(no output)\n(exit_code=124)", "d 124 1")
