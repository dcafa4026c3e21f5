"""Run the samples of the page PAGE in the current folder, with errors in the file LOG. See test_samples.py."""

import os
import re
import socket
import subprocess
import sys
import sysconfig
import traceback
import warnings
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from textwrap import dedent
from types import ModuleType

from fepipe.errors import FepipeWarning

FIRST_PAGE = Path(__file__).parents[2] / "docs" / "index.md"
BLOCK = re.compile(
    r"(?P<skip><!-- not run: .+ -->\s*)?^ *```(?P<language>\w*).*\n(?P<body>(?s:.*?))^ *```\n"
    r"(?:\s*^ *```text\n(?P<shown>(?s:.*?))^ *```\n)?",
    re.MULTILINE,
)
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def refuse_the_network(event, args):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and args[0].family != socket.AF_UNIX):
        raise PermissionError("A sample may not use the network.")


def words(text):
    """Leave out figures, signs, and places such as train.py:14."""
    return " ".join(re.findall(r"[^\W\d]+", re.sub(r"\S+:\d+|\de[+-]\d", " ", text)))


def require_shown(place, shown, printed, failed):
    if failed != bool(re.search(r"^[\w.]+Error: ", shown, re.MULTILINE)):
        sys.exit(f"{place} {'failed' if failed else 'should have failed'}:\n{printed}")
    for line in shown.splitlines():
        if words(line) not in words(printed):
            sys.exit(f"{place} does not print {line!r}. It prints:\n{printed}")


def run_python(code, namespace):
    with redirect_stdout(StringIO()) as output:
        try:
            exec(code, namespace)
        except Exception as error:
            return output.getvalue() + "".join(traceback.format_exception(error)), True
    return output.getvalue(), False


def run_command(command):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    done = subprocess.run(command, shell=True, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    return done.stdout + done.stderr, done.returncode != 0


def save_if_a_file(body):
    return (name := FILE_NAME.match(body)) and Path(name[1]).write_text(body)


def run(page):
    for block in BLOCK.finditer(FIRST_PAGE.read_text()):
        save_if_a_file(block["body"])
    text = page.read_text()
    script = sys.modules["__main__"] = ModuleType("__main__")
    for block in BLOCK.finditer(text):
        body, lines_above = dedent(block["body"]), text.count("\n", 0, block.start("body"))
        place = f"The sample at {page}:{lines_above}"
        if block["language"] == "python":
            code = compile("\n" * lines_above + body, str(page), "exec")
            if not block["skip"] and not save_if_a_file(body):
                require_shown(place, dedent(block["shown"] or ""), *run_python(code, vars(script)))
        elif block["language"] == "console" and not block["skip"]:
            for entry in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                command, _, shown = entry.partition("\n")
                require_shown(f"{place}, {command},", shown, *run_command(command))


if __name__ == "__main__":
    os.dup2(os.open(globals()["LOG"], os.O_WRONLY | os.O_CREAT), 2)
    sys.path.insert(0, os.getcwd())
    sys.addaudithook(refuse_the_network)
    warnings.simplefilter("error", FepipeWarning)
    run(globals()["PAGE"])
