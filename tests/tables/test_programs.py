import jaxblr as blr
from jaxblr.tables import programs


def test_stored_programs_give_the_same_fit_and_are_mended(frame, same, tmp_path, monkeypatch):
    def summary():
        programs._stored.cache_clear()
        return blr.fit("y ~ x + z", frame, by="site").summary()

    expected = summary()
    monkeypatch.setenv("JAXBLR_PROGRAM_CACHE", str(tmp_path))
    same(summary(), expected)
    stored = {path: path.stat().st_ino for path in tmp_path.iterdir()}
    damaged = min(stored, key=lambda path: path.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:100])
    same(summary(), expected)
    assert len(stored) > 1
    assert [path for path in stored if path.stat().st_ino != stored[path]] == [damaged]
