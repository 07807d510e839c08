"""`forebay completions`"""

import subprocess

import pytest

from support.cluster import run
from support.commands import refusal

# Calls the function that the script registers, as bash does on Tab.
PRESS_TAB = """
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
read -r _ function _ < <(complete -p forebay | grep -o -- '-F .*')
"$function" forebay "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
echo "${COMPREPLY[@]}"
"""


def test_bash_completes_commands_flags_and_values():
    script = run("completions", "bash").stdout + PRESS_TAB

    def complete(line):
        command = ["bash", "-s", "forebay", *line.split()]
        done = subprocess.run(command, input=script, capture_output=True, text=True, check=True)
        return done.stdout.split()

    assert complete("disp") == ["dispatcher"]
    assert complete("worker --drain") == ["--drain-timeout"]
    assert complete("pack --max-si") == ["--max-side"]
    assert complete("status --log-format j") == ["json"]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_have_a_script(shell):
    assert "drain-timeout" in run("completions", shell).stdout


def test_an_unknown_shell_is_told_the_known_ones():
    assert "zsh" in refusal("completions", "csh")
