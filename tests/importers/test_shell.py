"""A launch script is read as bash reads it, and nothing in it is run."""

import pytest

import hp_explore as hp
from hp_explore.importers.shell import read_script, readable, unknown_in
from tests.support.trainer_jobs import words_from_bash

SCRIPTS = {
    "arrays": 'A=(--a 1 # one\n "--b 2" \\\n --c)\nA+=(3)\ntorchrun "${A[@]}" ${A[@]} ${#A[@]} $A',
    "text": 'T=2\nO=" \\\n --t $T\n --u ${T}x"\nO="$O --v"; O+=" 3"\ntorchrun $O "$T" \'$T\' \\$T',
    "empty": 'A=(); B=""\ntorchrun "${A[@]}" "$B" $B "$@" a',
    "comments": "torchrun a \\\n `# a note` \\\n b#c # d \\\ntrue",
    "defaults": 'X=$1; : ${Y:=4}\ntorchrun ${X:-"a b"} ${Z-2} $Y ${Y:+--y $Y} ${Z:+no}',
    "edits": "P=a/b/Run.sh\ntorchrun ${P##*/} ${P%/*} ${P%%/*} ${P/b/c} ${P,,} ${#P}",
    "arithmetic": (
        "N=4; G=8; let W=N*G; ((W += 2)); M=N\n"
        "torchrun $(($N*$G)) $[W / 3] $(( (W-1) % 5 )) $(expr $N \\* 2) $((-7/2)) $((N>2 ? 1 : 0))"
    ),
    "if": (
        'S=70B; N=2\nif [ "$S" = 8B ]; then T=1; elif [[ $S == 7* && $N -gt 1 ]]; then T=8\n'
        'else T=2; fi\n[ -z "$U" -a $N != 3 ] && U=5 || U=6\n(( N < 2 )) && T=0\ntorchrun $T $U'
    ),
    "case": 'S=b2\ncase "$S" in\n a) T=1 ;;\n c|b*) T=2 ;;\n *) T=3\nesac\ntorchrun $T',
    "loops": (
        'for i in 1 2; do A="$A $i"; done\nwhile [[ $# -gt 0 ]]; do shift; done\n'
        "n=0; until [ $n -ge 3 ]; do n=$((n+1)); done\ntorchrun $A $n"
    ),
    "calls": 'go() { local t=$1; shift; torchrun --t $t "$@"; }\nfunction no { :; }\ngo 2 a "b c"',
    "eval": "C=\"torchrun --l 'a|b' --n \\$N\"\nN=3 && eval $C",
    "heredoc": "N=2\nA=$(cat <<EOF\n--n $N\n--m 1\nEOF\n)\ntorchrun $A",
    "redirects": "X=1 torchrun a 2>&1 < /dev/null b | cat",
}


def last_command(text):
    return read_script(text, "job.sh", {}, lambda path: None).commands


@pytest.mark.parametrize("name", SCRIPTS)
def test_torchrun_gets_the_words_that_bash_gives_it(name):
    (words,) = [each.words for each in last_command(SCRIPTS[name]) if each.words[0] == "torchrun"]
    known = [word for word in words[1:] if not unknown_in(word)]
    assert known == words_from_bash(SCRIPTS[name])


def test_a_command_is_not_run_and_its_output_is_unknown(tmp_path):
    file = tmp_path / "made"
    commands = last_command(f"echo 1 > {file}\nN=$(touch {file})\ntorchrun $((N + 1))")
    assert not file.exists()
    assert unknown_in(commands[-1].words[1])[0].startswith("$(touch ")


def test_a_branch_on_a_file_leaves_unknown_only_what_it_changes():
    text = 'A="--a 1"; B=2\nif [ -f x ]; then A="$A --c"; B=2; fi\ntorchrun $A $B'
    words = last_command(text)[-1].words
    assert list(map(readable, words)) == ["torchrun", "--a", "1", "$A (--c)", "2"]


@pytest.mark.parametrize(
    "text, message",
    [
        ('a\nB="x\ny', r'line 2: A quote \("\) is never closed'),
        ("if true; then a", "Expected 'fi'"),
        ("a\nfi", "line 2: Nothing that is open"),
        ("f() { f; }; f", "nested too deeply"),
        ("A=x\n" + "A=$A$A\n" * 40, "expands past the limit"),
        ("A='1 2 3 4 5 6 7 8 9'\n" + "for i in $A; do " * 9 + ":" + "; done" * 9, "past the limit"),
    ],
)
def test_a_broken_or_endless_script_is_refused(text, message):
    with pytest.raises(hp.PlanError, match=message):
        last_command(text)
