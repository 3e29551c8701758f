#!/usr/bin/python3 -S
"""A stand-in for `nono run`, on nono's own library, so the confinement is real. Like it, it leaves /tmp open."""

import os
import sys

sys.path.append("/opt/nono")
import _nono_py as nono

split = sys.argv.index("--")
words, command = iter(sys.argv[1:split]), sys.argv[split + 1 :]
assert next(words) == "run"
rules = nono.CapabilitySet()
for folder, mode in (("/usr", "READ"), ("/etc", "READ"), ("/tmp", "READ_WRITE"), ("/dev", "READ_WRITE")):
    rules.allow_path(folder, getattr(nono.AccessMode, mode))
for word in words:
    if word == "--allow":
        rules.allow_path(next(words), nono.AccessMode.READ_WRITE)
    elif word == "--allow-cwd":
        rules.allow_path(os.getcwd(), nono.AccessMode.READ)
    elif word == "--block-net":
        rules.block_network()
    elif word != "--silent":
        sys.exit(f"unexpected argument {word}")
nono.apply_seccomp(rules)
os.execvp(command[0], command)
