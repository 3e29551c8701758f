"""Which files a digest covers, whether a supervisor takes it or a script.

It covers every name, mode and link in the work, start and home folders, and the contents of what has changed since the
set-up. Of `.git` it covers only `HEAD` and the refs. A digest that takes over 5 s is given up, and the episode can then
no longer be replayed.
"""

IGNORED = ("__pycache__", ".cache", ".npm", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis")
BY_NAME = (".log", "nohup.out", ".pid", ".tar", ".tgz", ".gz", ".zip", ".whl", ".jar", ".pyc")
"""Files whose names end so hold times or pids. Only their names and modes count."""
OWN_PREFIX = ".sandloop-"
INSTALLS = (
    *("/opt", "/usr/bin", "/usr/local/bin", "/var/lib/dpkg/info", "/usr/lib/node_modules"),
    "/usr/local/lib/node_modules",
    *(f"{prefix}/lib/python3*/*-packages" for prefix in ("/usr", "/usr/local", "/opt/*", "/opt/*/envs/*")),
)
"""A download may fail in a replay and print the same. What is installed shows in the names in these folders."""
