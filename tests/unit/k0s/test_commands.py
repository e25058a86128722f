import pytest

from agent.api.errors import AgentError
from agent.k0s.commands import backup, components, sysinfo, validate_config
from agent.k0s.install import Components
from agent.runtime.programs import run


def test_components(program):
    k0s = program("k0s", """echo '{"k0s": "v1.33.4+k0s.0", "runc": "1", "etcd": "3.5.21"}'""")
    assert components(k0s) == Components("v1.33.4+k0s.0", etcd="3.5.21")


@pytest.mark.parametrize(
    ("body", "cause"), [("echo hello", "did not print"), ("kill -9 $$", "killed by signal 9")]
)
def test_another_program_has_no_components(program, body, cause):
    with pytest.raises(AgentError, match=cause):
        components(program("k0s", body))


def test_a_missing_binary_is_an_error(tmp_path):
    with pytest.raises(AgentError, match=r"Cannot run .*/k0s: No such file"):
        components(tmp_path / "k0s")


def test_a_command_that_hangs_is_ended(program):
    with pytest.raises(AgentError, match=r"did not finish in 0\.05 s"):
        run(str(program("k0s", "exec sleep 600")), timeout=0.05)


def test_validate_config_gives_the_binary_s_message(program):
    k0s = program("k0s", "grep -q good || { echo 'Error: unknown field' >&2; exit 1; }")
    assert (validate_config(k0s, "good"), validate_config(k0s, "bad")) == (None, "unknown field")


def test_sysinfo_lists_only_rejections_for_this_role(program, make_install, tmp_path):
    lines = "A: 1 (pass)\nB: 2 (warning: low)\n  C: v1 (rejected: old)\nD: error: denied"
    k0s = program("k0s", f"echo \"$*\" >args; echo '{lines}'; exit 1")
    assert sysinfo(k0s, make_install()) == ["C: v1 (rejected: old)", "D: error: denied"]
    assert (
        tmp_path / "args"
    ).read_text() == f"sysinfo --controller=true --worker=false --data-dir={tmp_path}/data\n"


def test_backup_returns_the_new_archive_and_never_an_old_one(program, make_install, write, tmp_path):
    write({"saved/k0s_backup_9.tar.gz": ""})
    with pytest.raises(AgentError, match="wrote no archive"):
        backup(program("k0s", "true"), make_install(), tmp_path / "saved")
    k0s = program("k0s", 'touch "${2#--save-path=}/k0s_backup_1.tar.gz"')
    assert backup(k0s, make_install(), tmp_path / "saved") == tmp_path / "saved/k0s_backup_1.tar.gz"
