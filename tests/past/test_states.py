"""checkout, exec and bisect: each state is exact, or says where it is not."""

import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time

import pytest
from support.rigs import ALICE, Namespace, as_user, like_a_desktop, needs_root
from workspaces import COWFS, eventually, manifest

from cowfs import CowfsError

TREE = """
    mkdir -p d/deep empty; echo a >d/f; ln d/f twin; echo x >d/deep/x; ln -s d link; mkfifo pipe
    seq 99999 >big; truncate -s 300M holes; echo end >>holes; printf 1 >$'odd\\xff\\n'
    echo s >tool; chmod 4755 tool; chmod 700 d
    setfattr -n user.a -v b d/f d; echo same >untouched; sleep 0.05"""
TURNS = [
    "echo b >>twin; rm twin; echo in | dd of=big bs=1 seek=70000 conv=notrunc; chmod 644 tool",
    "mv d e; echo y >e/deep/x; mkdir d; echo new >d/f; setfattr -x user.a e",
    "rm -r e link pipe holes odd*; mv big empty/big; sed -i.bak s/new/newer/ d/f",
]
LISTING = "find . -printf '%p %M %s %l\\n' | grep -v ' d' | sort"
LISTING += "; find . -type f -size -2M | sort | xargs -d'\\n' md5sum"


@pytest.fixture(params=["mounted", "unmounted"])
def settle(request, ws):
    return ws.unmount if request.param == "unmounted" else lambda: None


def test_checkout_gives_every_state_exactly(ws, settle):
    ws.sh(TREE.replace("300M", "3M"))
    states = [manifest(ws.path, times=True)]
    ws.mount()
    for script in TURNS:
        ws.turn(script)
        states.append(manifest(ws.under, times=True))
    settle()
    for number in (1, 2, 3):
        for after in (False, True):
            done = ws.client.checkout(number, into := ws.out / f"{number}-{after}", after=after)
            assert (done["outcome"], done["gaps"]) == ("done", [])
            assert manifest(into, times=True) == states[number - 1 + after], (number, after)
    assert (ws.out / "1-False/holes").stat().st_blocks < 1000
    assert manifest(ws.under, times=True) == states[-1]
    assert len(ws.client.log()["turns"]) == 3


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 3))))
def test_checkout_after_random_steps_and_restores(ws, seed):
    chosen, names = random.Random(seed), ["a", "b", "c", "a/a", "a/b", "b/a", "b/c", "a/a/c"]
    scripts = "echo $RANDOM >{0}|echo $RANDOM >>{0}|mkdir -p {0}|rm -r {0}|mv -T {0} {1}"
    scripts += "|ln {0} {1}|chmod 7$((RANDOM%8))0 {0}"
    scripts = [*scripts.split("|"), "sed -i.c 1d {0}", "seq $RANDOM >{0}", "ln -s nowhere {0}"]
    ws.sh("mkdir -p a/a b; echo 1 >c; echo 2 >a/b; ln c b/c; sleep 0.05")
    ws.mount()
    states = {}
    for _ in range(8):
        if states and chosen.random() < 0.25:
            ref = ws.client.restore(chosen.choice(list(states)), force=True)["ref"]
        else:
            lines = (chosen.choice(scripts).format(*chosen.sample(names, 2)) for _ in range(5))
            ref = ws.turn(f"RANDOM={seed}; " + "".join(f"{line} || true; " for line in lines))
        if ref:
            states[ref] = manifest(ws.under)
    for ref, state in states.items():
        assert ws.client.checkout(ref, ws.out / str(ref), after=True)["gaps"] == [], ref
        assert manifest(ws.out / str(ref)) == state, ref


def test_checkout_is_exact_while_an_agent_works(ws):
    ws.sh("for d in $(seq 9); do mkdir $d; for f in $(seq 20); do seq $f 99 >$d/$f; done; done; sleep 0.05")
    before = manifest(ws.under)
    ws.mount().turn("touch first")

    def churn(done, total):
        if number := next(numbers, 0):
            ws.sh(
                f"sed -i 1d */{number}; echo 1 | tee -a */20; rm */1{number}; mv {10 - number} moved{number}"
            )

    numbers = iter(range(1, 10))
    assert ws.client.checkout(1, ws.out / "old", on_progress=churn)["gaps"] == []
    assert manifest(ws.out / "old") == before != manifest(ws.under)


def test_checkout_reaches_below_the_longest_path_and_into_read_only_directories(ws):
    ws.sh("mkdir -p {closed,shared}/in; echo 1 | tee {closed,shared}/in/f f")
    ws.sh("chmod 555 closed; chmod 3777 shared")
    ws.sh("for n in $(seq 40); do mkdir $(printf %0250d $n); cd 0*; echo $n >f; done; sleep 0.05")
    listing = "find . -printf '%d %f %M %T@\\n' -name f -execdir cat f ';' | sort"
    before = ws.sh(listing)
    ws.mount().turn("echo 2 | tee f closed/in/f")
    assert ws.client.checkout(1, ws.out / "old")["gaps"] == []
    assert ws.sh(f"cd $OUT/old; {listing}") == before


def test_further_roots_have_their_past_too(ws):
    ws.sh("mkdir ../lib; echo old | tee f ../lib/f; sleep 0.05")
    ws.cowfs("run", "--also", ws.root / "lib", "--", "sh", "-c", "echo new | tee f ../lib/f")
    assert ws.cowfs("exec", 1, "--", "sh", "-c", "cat f ../lib/f; rm ../lib/f").stdout == "old\nold\n"
    ws.client.checkout(1, ws.out / "alone")
    ws.client.checkout(1, ws.out / "all", further_roots=True)
    found = ws.sh("grep -r . ../lib; cd $OUT; grep -r . | sort").split()
    assert found == ["../lib/f:new", "all/lib/f:old", "all/workspace/f:old", "alone/f:old"]


def test_checkout_keeps_to_a_new_or_empty_directory(ws, settle):
    ws.sh("echo 1 >f")
    ws.mount().turn("echo 2 >f")
    settle()
    (ws.out / "mine").write_text("precious")
    for taken in (ws.out, ws.out / "mine"):
        assert ws.json("checkout", 1, taken, status=1)["error"]["code"] == "not_empty"
    assert ws.json("checkout", 9, ws.out / "new", status=1)["error"]["code"] == "unknown_ref"
    assert os.listdir(ws.out) == ["mine"]
    ws.cowfs("checkout", 1, "old")
    assert ws.sh("ls old; cat old/f") == "f\n1"


def test_what_is_not_as_it_was_is_named(ws):
    ws.sh("mkdir build gone; echo o >build/o; seq 9999 >large")
    ws.sh("echo 1 | tee fine offline under both gone/f; sleep 0.05")
    ws.mount("--exclude", "build/", "--max-file-size", "1k").turn(
        "echo 2 >fine; echo p >build/o; echo 0 >large"
    )
    ws.sh("echo 2 >$UNDER/under")
    ws.unmount()
    ws.sh("echo 2 | tee offline both; rm gone/f")
    ws.mount().turn("echo 3 >both")
    done = ws.json("checkout", 1, ws.out / "old", status=4)
    expected = {"build/o", "large", "offline", "under", "both", "gone"}
    assert {gap["path"] for gap in done["gaps"]} == expected
    assert not (ws.out / "old/large").exists() and (ws.out / "old/fine").read_text() == "1\n"
    ran = ws.cowfs("exec", "--json", 1, "--", "cat", "fine", "large", status=1)
    assert ran.stdout == "1\n" and "Input/output error" in ran.stderr
    assert {gap["path"] for gap in json.loads(ran.stderr.splitlines()[-1])["gaps"]} == expected


def test_exec_shows_the_past_and_keeps_its_writes_to_itself(ws, settle):
    ws.sh(TREE.replace("printf 1 >$'odd\\xff\\n'", "touch odd"))
    before = ws.sh(LISTING)
    ws.mount()
    for script in TURNS:
        ws.turn(script)
    settle()
    present, log = manifest(ws.under, times=True, skip=["holes"]), ws.client.log()
    wreck = "tail -c 4 holes; getfattr --only-values -n user.a d/f; stat -c %h twin"
    wreck += "; mv d moved; rm -r ./*; echo 1 >new"
    done = ws.cowfs("exec", 1, "bash", "-ec", f"{LISTING}; pwd; {wreck}; exit 7", status=7)
    assert (done.stdout, done.stderr) == (f"{before}\n{ws.path}\nend\nb2\n", "")
    assert (manifest(ws.under, times=True), ws.client.log()) == (present, log)


def test_exec_stays_in_the_past_while_an_agent_works_and_turns_expire(ws):
    ws.sh("mkdir d; echo old | tee opened later d/inner deleted; sleep 0.05")
    ws.mount("--keep-turns", "2").turn("echo 1 >first")
    script = "exec 3<opened; touch $OUT/ready; read; cat <&3; cat later d/inner deleted; ls"
    command = [COWFS, "-C", ws.path, "exec", "1", "--", "bash", "-ec", script.replace("$OUT", str(ws.out))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/"
    ) as running:
        eventually((ws.out / "ready").exists, 60)
        for change in (
            "echo new | tee opened later d/inner",
            "mv d e; rm deleted",
            *["echo $RANDOM >made"] * 3,
        ):
            ws.turn(change)
        ws.client.gc()
        with pytest.raises(CowfsError, match="expired"):
            ws.client.checkout(1, ws.out / "expired")
        assert running.communicate("\n", 60)[0].split() == [*["old"] * 4, "d", "deleted", "later", "opened"]
    assert running.returncode == 0


def test_exec_exits_as_run_does(ws):
    ws.mount().turn("mkdir later")
    assert "cannot run nonesuch" in ws.cowfs("exec", 1, "--", "nonesuch", status=127).stderr
    ws.cowfs("exec", 1, "--", "/", status=126)
    ws.cowfs("exec", 9, "--", "true", status=125)
    assert "cannot enter" in ws.cowfs("-C", "later", "exec", 1, "--", "true", status=125).stderr
    command = [COWFS, "-C", ws.path, "exec", "1", "--", "sh", "-c", "echo up; exec sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd="/") as running:
        running.stdout.readline()
        running.send_signal(signal.SIGTERM)
    assert running.returncode == 128 + signal.SIGTERM


@needs_root
def test_a_user_needs_no_root_and_is_told_where_namespaces_are_forbidden(ws):
    with Namespace(ws, like_a_desktop(ws.out), prefix=as_user(ALICE)) as alice:
        subprocess.run(["chown", "-R", f"{ALICE}:{ALICE}", ws.root], check=True)
        alice.sh(
            "mkdir -p closed; echo 1 >f; echo 2 >closed/f; echo 3 >sealed; chmod 0 sealed; chmod 500 closed"
        )
        before = manifest(ws.under)
        alice.mount()
        alice.sh(f"{COWFS} run -- sh -c 'echo new >f'")
        script = "id -u; cat f closed/f; echo x >>f; chmod 700 closed; rm -r closed; ls"
        assert alice.sh(f"{COWFS} exec 1 -- sh -ec {shlex.quote(script)}").split() == [
            str(ALICE),
            *"12f",
            "sealed",
        ]
        alice.sh(f"{COWFS} checkout 1 {ws.root}/old")
        assert manifest(ws.root / "old") == before
        alice.json("unmount")
        forbid = "echo 0 >/proc/sys/user/max_user_namespaces; setpriv --bounding-set=-all --inh-caps=-all"
        refused = alice.sh(f"unshare -r sh -c '{forbid} {COWFS} exec 1 -- true'", status=125)
        assert "forbids user namespaces" in refused and "cowfs checkout" in refused


def many_steps(ws, count):
    with ws.client.turn("count"):
        for number in range(1, count + 1):
            with ws.client.step(f"write {number}"):
                (ws / "n").write_text(f"{number}\n")


def test_bisect_takes_twelve_runs_for_a_thousand_steps(ws):
    ws.sh("echo 0 >n")
    many_steps(ws.mount(), 1000)
    done = ws.cowfs("bisect", "--", "sh", "-c", f"echo >>{ws.out}/runs; test $(cat n) -lt 667")
    assert (
        "step 1.667 (write 667)" in done.stdout and "n | 2 +-" in done.stdout and "undo 1.667`" in done.stdout
    )
    assert len((ws.out / "runs").read_text()) <= 12
    assert done.stderr.count("steps left") + done.stderr.count("step left") == len(
        (ws.out / "runs").read_text()
    )


def test_bisect_checks_its_ends_and_follows_gits_statuses(ws):
    ws.sh("echo 0 >n")
    many_steps(ws.mount(), 4)
    ws.unmount()

    def bisect(script, **ends):
        return ws.client.bisect(["sh", "-c", f"n=$(cat n); {script}"], **ends)

    for script, code in (("true", "good_at_the_end"), ("false", "bad_at_the_start"), ("kill $$", "aborted")):
        with pytest.raises(CowfsError) as raised:
            bisect(script)
        assert raised.value.code == code
    unsure = bisect("[ $n = 2 ] && exit 125; [ $n -lt 3 ]")
    assert (unsure["outcome"], unsure["ref"], unsure["suspects"]) == ("partial", None, ["1.2", "1.3"])
    assert bisect("[ $n = 1 ]", good="1.1", bad="1.2")["ref"] == "1.2"
    with pytest.raises(CowfsError, match="came after"):
        bisect("true", good="1.3", bad="1.2")


def test_a_virtual_environment_works_in_the_past(ws):
    ws.sh(
        f"{sys.executable} -m venv --without-pip venv; echo 'X = 1' >$(echo venv/lib/*/site-packages)/mine.py"
    )
    ws.mount().turn("rm -r venv")
    done = ws.cowfs("exec", 1, "--", "venv/bin/python", "-c", "import mine; print(mine.X, mine.__file__)")
    assert done.stdout.startswith(f"1 {ws.path}/venv/")


def test_times_are_refs(ws):
    ws.sh("echo 0 >f")
    ws.mount()
    moments = []
    with ws.client.turn("one long step"):
        for number in (1, 2):
            moments.append(time.time())
            time.sleep(0.05)
            ws.sh(f"echo {number} >new{number}; sleep 0.05")
    ws.turn("rm f")
    ws.client.checkout(f"@{moments[1]}", ws.out / "within")
    assert sorted(os.listdir(ws.out / "within")) == ["f", "new1"]
    assert ws.client.show("@1h")["turns"] == [1, 2]
    assert ws.json("restore", "@1h", status=1)["error"]["code"] == "before_history"
    assert ws.json("restore", "@2999-01-01", status=2)["error"]["code"] == "usage"
    # The caller's zone counts, and not the daemon's.
    spelled = (
        time.strftime("@%Y-%m-%d %H:%M:%S", time.gmtime(moments[0] + 9 * 3600)) + f"{moments[0] % 1:.3f}"[1:]
    )
    ws.cowfs("restore", spelled, env={**os.environ, "TZ": "JST-9"})
    assert ws.sh("ls") == "f"
