"""The journal's file: who may read it, how large it gets, and what happens without room."""

import stat

import pytest

from histostore.journal import layout, records
from histostore.journal.file import JournalFile

NO_ROOM = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))\n"


def test_a_journal_is_private_whatever_the_umask_and_500_fit_in_64_mb(host):
    host.run("""
        os.umask(0)
        for number in range(300_000):
            histostore.record(f"reports.exports.MonthlyStatement{number % 200}", 0.1)
        assert histostore.flush(30)
        os._exit(0)
    """)
    [path] = host.files()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert 500 * path.stat().st_size < 64 * 2**20


@pytest.mark.parametrize("earlier_saves", [1, 2, 3])
def test_a_file_shrinks_to_its_latest_tail(earlier_saves, tmp_path):
    file = JournalFile(str(tmp_path / "journal"))
    for tail in [b"long" * 1000] * earlier_saves + [b"short"]:
        assert file.replace_tail(tail) and file.read_tail() == tail
    assert (tmp_path / "journal").stat().st_size == layout.MAPPED_BYTES + 5
    file.close()


def test_a_run_that_a_signal_handler_records_while_the_journal_opens_is_kept(host):
    host.run("""
        from histostore.journal import journal
        signal.signal(signal.SIGUSR1, lambda *_: histostore.record("handler", 1))
        def interrupted():
            journal.resident_bytes = int
            signal.raise_signal(signal.SIGUSR1)
            return 0
        journal.resident_bytes = interrupted
        histostore.record("job", 1)
    """)
    assert host.counts() == {"job": (1, 0), "handler": (1, 0)}


def test_a_file_that_has_got_the_journal_s_descriptor_is_never_written(host, tmp_path):
    finished = host.run(f"""
        histostore.record("job", 1)
        own = os.open({str(tmp_path / "own")!r}, os.O_RDWR | os.O_CREAT)
        os.dup2(own, histostore.process.runtime.runtime().journal.file._descriptor)
        histostore.record("another", 1)
    """)
    assert (finished.returncode, (tmp_path / "own").read_bytes()) == (0, b"")
    assert host.counts() == {"job": (1, 0), "another": (1, 0)}


def test_an_orderly_exit_leaves_no_file(host):
    host.run("with histostore.track('job'): pass")
    assert (host.counts(), host.files()) == ({"job": (1, 0)}, [])


def test_without_a_file_jobs_run_and_are_counted_with_one_warning(host):
    log = host.run(NO_ROOM.format(1000) + "for _ in range(3000): histostore.track('job')(int)()")
    assert log.stderr.count("set TMPDIR") == 1
    assert (host.counts(), host.files()) == ({"job": (3000, 0)}, [])


def test_runs_that_found_no_room_and_died_are_reported_as_missing(host):
    source = "for _ in range(5000): histostore.record('job', 0.1)\nos._exit(0)"
    host.run(NO_ROOM.format(layout.MAPPED_BYTES + 50_000) + source)
    assert "had no room" in host.collect()
    runs, drops = host.runs_and_drops()
    assert runs + drops == 5000 and runs > 1000 and drops > 1000
    assert f"{drops:,}" in " ".join(host.metrics.jobs().warnings)


def test_runs_that_were_sent_while_there_was_no_room_are_not_sent_again(host):
    host.run(f"""
        for number in range(1500):
            histostore.record(f"job{{number % 300}}", 0.1, job_id=os.urandom(30).hex())
        {NO_ROOM.format(layout.MAPPED_BYTES + 10_000)}
        assert histostore.flush(30)
        os._exit(0)
    """)
    host.collect()
    assert host.runs_and_drops() == (1500, 0)


def test_a_process_whose_sender_never_runs_has_a_bounded_file_and_counts_the_rest(host):
    host.run("""
        histostore.process.sender.Sender._run = lambda *_: None
        for _ in range(600_000):
            histostore.record("job", 0.1)
        os._exit(0)
    """)
    assert host.files()[0].stat().st_size < 9_000_000
    host.collect()
    assert sum(host.runs_and_drops()) == 600_000


def test_more_jobs_at_once_than_entries_do_no_harm(host):
    host.run("""
        for run in [histostore.begin("many", job_id=number) for number in range(5000)]:
            run.finish()
        histostore.begin("last")
        os._exit(0)
    """)
    host.collect()
    assert host.counts() == {"many": (5000, 0), "last": (0, 1)}


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_record_with_any_part_unwritten_is_left_out(is_plain):
    detailed = records.pack(1, "success", 0, 0.1, 9e8, records.details_of(1.0, "a job's id" * 9))
    whole = records.pack_head(1, 0, 0.1, 9e8) if is_plain else detailed
    for start in range(0, len(whole), 16):
        torn = whole[:start] + bytes(16) + whole[start + 16 :]
        assert records.count(whole + torn + bytes(64)) == (2 if torn == whole else 1)


def test_samples_and_heap_growth_are_not_counted_as_runs_that_found_no_room():
    kinds = (None, "failure", None, "skipped")
    chunk = b"".join(records.pack(1, each, 0, 0, 9e8, records.details_of()) for each in kinds)
    assert records.count(chunk + records.pack_end(1, 0.1, 9e8)) == 3
