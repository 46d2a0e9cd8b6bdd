import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.paddle_models import linear_model, lookup_model
from tests.support.pipelines import (
    ask,
    ask_at_once,
    failed_script,
    op_status,
    running_script,
    write_script,
)
from tests.support.server import wait_until

TRICKY = """
    import signal, subprocess

    def act(request, hook):
        if request.get("in") == hook:
            with open("acts", "a") as file:
                print(os.getpid(), file=file)
            {{
                "raise": lambda: 1 / 0,
                "exit": lambda: sys.exit(0),
                "crash": lambda: signal.raise_signal(signal.SIGSEGV),
                "vanish": lambda: os._exit(0),
                "hang": lambda: subprocess.run(["sleep", "1000"]),
                "nap": lambda: time.sleep(1),
            }}[request["do"]]()

    class Tricky(Op):
        def init_op(self):
            assert not os.path.exists("broken"), "it is broken"

        def preprocess(self, inputs, data_id, log_id):
            self.request = inputs["@DAGExecutor"]
            act(self.request, "preprocess")
            time.sleep(0.01)
            return {{"x": np.ones((1, 13))}}, False, None, ""

        def process(self, feeds, log_id):
            act(self.request, "process")
            return super().process(feeds, log_id)

        def postprocess(self, inputs, fetched, data_id, log_id):
            act(self.request, "postprocess")
            return {{"n": self.request.get("n", ""), "pid": str(os.getpid())}}, None, ""

    op = {op} | {{"local_service_conf": {{"model_config": {model!r}}}}}
    serve(Tricky("tricky", [read]), worker_num=16, op={{"tricky": op}}, dag={dag})
"""
MODES = pytest.mark.parametrize(
    ("op", "dag"),
    [({"concurrency": 4}, {}), ({"concurrency": 2}, {"is_thread_op": False}), ({}, {})],
    ids=["threads", "processes", "one thread"],
)


def tricky(folder, op=None, dag=None):
    text = TRICKY.format(op=op or {}, dag=dag or {}, model=str(linear_model()))
    return write_script(folder, text)


def among_good_requests(server, bad):
    """The bad one's reply. Every other must be right."""
    feeds = [{"n": n} for n in range(48)]
    replies = ask_at_once(server, [*feeds[:16], bad, *feeds[16:]])
    bad_reply = replies.pop(16)
    assert [reply.get("n", reply) for reply in replies] == [str(n) for n in range(48)]
    return bad_reply


def acts(folder):
    return [int(pid) for pid in (folder / "acts").read_text().split()]


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_an_exception_fails_its_request_alone_and_only_the_log_has_the_traceback(tmp_path):
    with running_script(tricky(tmp_path, {"concurrency": 4})) as server:
        for hook in ("preprocess", "process", "postprocess"):
            reply = among_good_requests(server, {"do": "raise", "in": hook})

            assert reply["err_no"] == 10000
            assert f"op 'tricky' failed in {hook}" in reply["err_msg"]
            assert reply["err_msg"].endswith("ZeroDivisionError: division by zero")
        assert "SystemExit" in ask(server, {"do": "exit", "in": "process"}, logid=77)["err_msg"]
        assert server.log.count("Traceback") == 4 and "log_id=77" in server.log
        assert op_status(server, "tricky")["restarts"] == 0


@MODES
def test_a_request_that_crashes_its_worker_fails_alone(tmp_path, op, dag):
    with running_script(tricky(tmp_path, op, dag)) as server:
        reply = among_good_requests(server, {"do": "crash", "in": "postprocess"})

        assert reply["err_no"] == 10000
        assert "'tricky' was killed by SIGSEGV" in reply["err_msg"]
        assert "exited with status 0" in ask(server, {"do": "vanish", "in": "process"})["err_msg"]
        assert ask(server, {"n": 1})["n"] == "1"
    # Twice only where other threads were running, so that the culprit was not known.
    assert len(acts(tmp_path)) - 1 <= (2 if op == {"concurrency": 4} else 1)


def test_an_input_that_has_ended_two_workers_is_refused_and_ends_no_third(tmp_path):
    bad = {"do": "crash", "in": "process"}
    with running_script(tricky(tmp_path)) as server:
        replies = [ask(server, bad, logid=number) for number in range(3)]

        assert ["has ended two workers" in each["err_msg"] for each in replies] == [0, 0, 1]
        assert "has ended two workers" in among_good_requests(server, bad)["err_msg"]
        assert len(acts(tmp_path)) == op_status(server, "tricky")["restarts"] == 2


def test_an_input_that_runs_well_between_two_crashes_is_not_refused(tmp_path):
    script = write_script(
        tmp_path,
        """
        class Moody(Op):
            def postprocess(self, inputs, fed, data_id, log_id):
                return (os._exit(1) if log_id else fed), None, ""

        serve(Moody("moody", [read]))
        """,
    )

    with running_script(script) as server:
        for _ in range(2):
            assert "exited with status 1" in ask(server, {"n": "1"}, logid=1)["err_msg"]
            assert ask(server, {"n": "1"}) == {"n": "1"}


def test_all_processes_of_an_op_refuse_an_input_that_has_ended_two_of_them(tmp_path):
    with running_script(tricky(tmp_path, {"concurrency": 3}, {"is_thread_op": False})) as server:
        replies = [ask(server, {"do": "crash", "in": "process"}) for _ in range(3)]

    assert ["has ended two workers" in each["err_msg"] for each in replies] == [0, 0, 1]


def test_an_input_that_the_op_rejects_between_two_crashes_is_not_refused(tmp_path):
    script = write_script(
        tmp_path,
        """
        class Moody(Op):
            def postprocess(self, inputs, fed, data_id, log_id):
                return (os._exit(1) if log_id else fed), 404, "no such user"

        serve(Moody("moody", [read]))
        """,
    )

    with running_script(script) as server:
        for _ in range(2):
            assert "exited with status 1" in ask(server, {"n": "1"}, logid=1)["err_msg"]
            assert ask(server, {"n": "1"})["err_no"] == 404


def test_an_input_that_was_stuck_in_process_runs_once_the_remote_service_is_back(tmp_path):
    script = write_script(
        tmp_path,
        f"""
        from npu_serving.pipeline.worker import handlers

        handlers._SECONDS_TO_UNWIND = 0.1

        class Calls(Op):
            def process(self, feeds, log_id):
                time.sleep(1000 if os.path.exists("outage") else 0)
                return feeds[0], 0, ""

        op = {{"local_service_conf": {{"model_config": {str(linear_model())!r}}}}}
        serve(Calls("calls", [read], timeout=500), op={{"calls": op}})
        """,
    )
    (tmp_path / "outage").touch()

    with running_script(script) as server:
        for count in (1, 2):
            assert ask(server, {"n": "1"})["err_no"] == 6000
            server.wait_for(lambda count=count: op_status(server, "calls")["restarts"] == count)
        (tmp_path / "outage").unlink()

        assert ask(server, {"n": "1"}) == {"n": "1"}


@pytest.mark.slow
@MODES
def test_a_hang_times_out_alone_and_leaves_nothing_behind(tmp_path, op, dag):
    with running_script(tricky(tmp_path, {**op, "timeout": 500}, dag)) as server:
        before = len(server.descendants)
        for hook in ("process", "preprocess"):
            reply = among_good_requests(server, {"do": "hang", "in": hook})

            assert reply["err_no"] == 6000 and "'tricky'" in reply["err_msg"]
        server.wait_for(lambda: not any(map(psutil.pid_exists, acts(tmp_path))))
        server.wait_for(lambda: len(server.descendants) == before)
        assert ask(server, {"n": 1})["n"] == "1"


def test_a_crash_in_one_thread_op_spares_a_request_in_another(tmp_path):
    script = write_script(
        tmp_path,
        """
        class Crashes(Op):
            def postprocess(self, inputs, fed, data_id, log_id):
                if fed["do"] == "crash":
                    time.sleep(0.1)
                    os._exit(1)
                return fed, None, ""

        class Naps(Op):
            def postprocess(self, inputs, fed, data_id, log_id):
                open("naps", "w").close()
                time.sleep(1)
                return fed, None, ""

        serve(Naps("b", [Crashes("a", [read])]), worker_num=2)
        """,
    )

    with running_script(script) as server, ThreadPoolExecutor(1) as thread:
        innocent = thread.submit(ask, server, {"do": "nap"})
        wait_until((tmp_path / "naps").exists)

        assert ask(server, {"do": "crash"})["err_no"] == 10000
        assert innocent.result() == {"do": "nap"}


def test_requests_that_expire_behind_a_slow_one_are_never_begun(tmp_path):
    script = write_script(
        tmp_path,
        """
        class Stalls(Op):
            def postprocess(self, inputs, fed, data_id, log_id):
                open(fed["n"], "w").close()
                while fed["n"] == "slow" and not os.path.exists("release"):
                    time.sleep(0.01)
                return fed, None, ""

        serve(Stalls("op", [read], timeout=60_000), worker_num=20)
        """,
    )

    with running_script(script, "--request_timeout", "1") as server, ThreadPoolExecutor(1) as one:
        ask(server, {"n": "quick"})
        slow = one.submit(ask, server, {"n": "slow"})
        wait_until((tmp_path / "slow").exists)
        late = ask_at_once(server, [{"n": "late"}] * 4)
        (tmp_path / "release").touch()

        assert slow.result() == {"n": "slow"} and ask(server, {"n": "next"}) == {"n": "next"}
    assert [reply["err_no"] for reply in late] == [6000] * 4
    assert not (tmp_path / "late").exists()


def test_a_timeout_is_tried_again_by_the_op_and_by_the_graph(tmp_path):
    with running_script(tricky(tmp_path, {"timeout": 100, "retry": 2}, {"retry": 3})) as server:
        reply = ask(server, {"do": "nap", "in": "process"})

    assert reply["err_no"] == 6000 and "100 ms, 2 times" in reply["err_msg"]
    assert len(acts(tmp_path)) == 6


def test_an_op_that_cannot_restart_turns_readiness_off_until_it_can(tmp_path):
    with running_script(tricky(tmp_path)) as server:
        (tmp_path / "broken").touch()
        ask(server, {"do": "crash", "in": "process"})
        server.wait_for(lambda: not server.is_ready())

        status, refusal = server.post_json({}, "/test/prediction")
        assert status == 503 and "it is broken" in refusal["message"]

        (tmp_path / "broken").unlink()
        server.wait_until_ready()
        assert ask(server, {"n": 1})["n"] == "1"


def test_a_failure_in_init_op_stops_the_start(tmp_path):
    (tmp_path / "broken").touch()

    line = failed_script(tricky(tmp_path, {"concurrency": 2}, {"is_thread_op": False}))

    assert line.endswith("op 'tricky' failed in init_op: AssertionError: it is broken")


def test_an_input_that_the_model_refuses_fails_alone_in_its_batch(tmp_path):
    script = write_script(
        tmp_path,
        f"""
        op = {{"local_service_conf": {{"model_config": {str(lookup_model())!r}}}}}
        last = Op("op", [read], batch_size=4, auto_batching_timeout=30_000)
        serve(last, worker_num=4, op={{"op": op}})
        """,
    )

    with running_script(script) as server:
        replies = ask_at_once(server, [{"ids": f"array([[{n}]])"} for n in (1, 2, 9, 3)])

    assert [reply.get("err_no") for reply in replies] == [None, None, 10000, None]
    assert replies[3] == {"vectors": "array([[[30.]]], dtype=float32)"}


def test_a_full_queue_is_refused_by_the_transport(tmp_path):
    nap = {"key": ["do", "in"], "value": ["nap", "process"]}
    script = tricky(tmp_path, {"concurrency": 2}, {"is_thread_op": False})
    script.write_text(script.read_text().replace("worker_num=16", "worker_num=1"))

    with running_script(script, "--max_queue_size", "1") as server, ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda _: server.post_json(nap, "/test/prediction"), range(16)))

    refusals = [reply["message"] for status, reply in answers if status == 503]
    assert 0 < len(refusals) < 16 and "--max_queue_size" in refusals[0]


def test_a_signal_to_every_process_finishes_what_was_accepted(tmp_path):
    with running_script(tricky(tmp_path)) as server, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, server, {"do": "nap", "in": "process", "n": 5})
        server.wait_for((tmp_path / "acts").exists)
        family = server.descendants
        for process in [server.process, *family]:
            process.send_signal(signal.SIGTERM)

        assert reply.result()["n"] == "5"
        assert server.process.wait(60) == 0
    wait_until(lambda: all(map(has_ended, family)))


def test_kill_9_of_the_server_leaves_no_worker_and_none_of_their_children(tmp_path):
    with running_script(tricky(tmp_path)) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(ask, server, {"do": "hang", "in": "process"})
        server.wait_for(lambda: "sleep" in [each.name() for each in server.descendants])
        family = server.descendants
        server.process.kill()
        server.process.wait()

    wait_until(lambda: all(map(has_ended, family)))


@pytest.mark.slow
def test_an_op_that_takes_or_gives_too_much_fails_its_request(tmp_path):
    script = write_script(
        tmp_path,
        """
        class Grows(Op):
            def postprocess(self, inputs, fed, data_id, log_id):
                if fed["n"] == "huge":
                    return {"n": "x" * (513 << 20)}, None, ""
                kept = [(np.ones(1 << 20), time.sleep(0.005)) for _ in range(int(fed["n"]))]
                return {"n": str(len(kept))}, None, ""

        serve(Grows("grows", [read]))
        """,
    )
    with running_script(script, "--run_memory_mb", "100") as server:
        assert "more than 100 MiB of memory" in ask(server, {"n": 200})["err_msg"]
        assert ask(server, {"n": 2})["n"] == "2"
    with running_script(script) as server:
        status, reply = server.post_json({"key": ["n"], "value": ["huge"]}, "/test/prediction")
        assert status == 413 and "the outputs take" in reply["error"]
