"""Includes in git's configuration, compared with what git itself makes of them."""

import subprocess

import pytest

from cowfs.git.config import IncludeContext, read_settings

CONDITIONS = {
    "gitdir:{top}/": True,
    "gitdir:{top}": False,
    "gitdir:~/Wo?k/.git": True,
    "gitdir:./[VW]ork/": True,
    "gitdir:Work/": True,
    "gitdir:work/": False,
    "gitdir/i:WORK/": True,
    "onbranch:feat/": True,
    "onbranch:*": False,
    "onbranch:x": False,
    "hasconfig:remote.*.url:file:///srv/**": True,
    "hasconfig:remote.*.url:file:///other/**": False,
    "unknown:x": False,
}


def read(path):
    with open(path, "rb") as file:
        return file.read()


def test_conditions_hold_where_they_do_for_git(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    top, main = tmp_path / "Work", tmp_path / "main"
    subprocess.run(["git", "init", "-q", "-b", "feat/x", top], check=True)
    (tmp_path / "more").write_text("[core]\nexcludesFile = included\n")
    for condition, holds in CONDITIONS.items():
        main.write_text(
            f'[core]\nexcludesFile = own\n[includeIf "{condition.format(top=top)}"]\npath = more\n'
            '[core]\npager = cat\n[remote "origin"]\nurl = file:///srv/a/b\n'
        )
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(main))
        gits = subprocess.check_output(["git", "config", "core.excludesFile"], cwd=top).strip()
        settings = read_settings([bytes(main)], read, IncludeContext([bytes(top / ".git")], b"feat/x"))
        ours = [each.value for each in settings if each.name == b"excludesfile"][-1]
        assert ours == gits == (b"included" if holds else b"own"), condition


def test_a_setting_after_an_include_wins_and_cycles_end():
    text = b"[core]\na = 1\n[include]\n" + b"path = self\n" * 3 + b"[core]\na = 2\n"
    once = {b"/main": text.replace(b"self", b"more"), b"/more": b"[core]\na = 3\n"}
    assert read_settings([b"/main"], once.get, IncludeContext([], None))[-1].value == b"2"
    assert read_settings([b"/self"], lambda path: text, IncludeContext([], None))


@pytest.mark.parametrize("section", ["include", "includeIf.onbranch:main", "includeIf.gitdir:**/.git"])
def test_an_included_excludes_file_decides_what_is_ignored(ws, section):
    ws.sh(
        f"""git init -q -b main; echo '*.draft' >$OUT/ignore
        git config -f $OUT/inner core.excludesFile $OUT/ignore; git config -f shared include.path $OUT/inner
        git config '{section}.path' ../shared"""
    )
    turn = ws.mount().turn("touch a.draft b")
    assert [each["path"] for each in ws.client.show(turn, no_ignored=True)["changes"]] == ["b"]
