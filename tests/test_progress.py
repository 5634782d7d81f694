"""What start-up shows of its progress where there is no terminal."""

from engine.progress import Download, Progress


def test_quick_work_shows_nothing(capsys):
    assert list(Progress(range(3), desc="Loading")) == [0, 1, 2]
    assert capsys.readouterr().err == ""


def test_slow_work_shows_whole_lines_and_a_download_only_its_bytes(capsys, monkeypatch):
    monkeypatch.setattr("engine.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("engine.progress.LINE_SECONDS", 0)
    with Download(desc="Fetching 2 files", total=2, mininterval=0) as files:
        files.update()
    with Download(desc="Reconstructing", total=0, unit="B", mininterval=0) as size:
        size.total = 4e9
        size.update(1e9)
    assert capsys.readouterr().err == "Downloading: 25% of 4.00GB\n"
