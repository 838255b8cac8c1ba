from opserve.runtime.lifecycle.sources import unserved
from opserve.runtime.triton.survey import Survey


def test_a_large_tree_is_read_over_many_steps_and_forgets_what_has_gone(tmp_path):
    files = [tmp_path / f"{number}/a/model.onnx" for number in range(40)]
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
    survey, counts = Survey([tmp_path], tmp_path / "0"), []
    for _ in range(30):
        survey.advance(30)
        counts.append(len(survey.found))
    assert counts == sorted(counts) and counts[5] == 0
    assert survey.found.keys() == set(map(str, files[1:]))
    files[1].unlink()
    for _ in range(60):
        survey.advance(30)
    assert survey.found.keys() == set(map(str, files[2:]))


def test_the_notices_are_bounded_and_logged_once(tmp_path, caplog):
    for number in range(unserved.MAX_NOTICES + 50):
        (tmp_path / f"{number}.onnx").touch()
    files = unserved.Unserved([tmp_path], tmp_path / "scratch")
    for at_start in (True, False, False, False):
        files.look(at_start)
        files.explain({}, {})
    assert len(files.notices) == len(caplog.records) == unserved.MAX_NOTICES + 1
