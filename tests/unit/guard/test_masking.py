"""What `mask` takes out, and what it must leave for a person to read."""

import pytest

from agent.api.masking import last_lines, mask

SECRET = "hunter2Xy"
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n{SECRET}==\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("> Authorization: Basic X", "> Authorization: ***"),
        ("curl -H 'Proxy-Authorization: Token X' -v", "curl -H 'Proxy-Authorization: ***' -v"),
        ("sent Basic X and Bearer X", "sent Basic *** and Bearer ***"),
        ('{"password": "X and X", "user": "me"}', '{"password": "***", "user": "me"}'),
        (r'{"password":"X\"X"}', '{"password":"***"}'),
        (r'msg="{\"password\":\"X\\\"X\"}" a=b', r'msg="{\"password\":\"***\"}" a=b'),
        ('password: "X and no closing quote X', 'password: "***'),
        ("api_key=X a=b", "api_key=*** a=b"),
        ("x-api-key: X", "x-api-key: ***"),
        ("AWS_SECRET_ACCESS_KEY = 'X'", "AWS_SECRET_ACCESS_KEY = '***'"),
        ("DB_PASS=X,X", "DB_PASS=***"),
        ("login --password X --debug", "login --password *** --debug"),
        ("{User:me Password:X", "{User:me Password:***"),
        ("--kubelet-extra-args=--token=X", "--kubelet-extra-args=--token=***"),
        ("https://X@git.example/a", "https://***@git.example/a"),
        ("https_proxy=http://me:X/@X@proxy:3128", "https_proxy=http://***@proxy:3128"),
        ("me:X@tcp(db)/k0s", "***@tcp(db)/k0s"),
        ('Get "https://m.example/k0s?X": EOF', 'Get "https://m.example/k0s?***": EOF'),
        ("https://m.example:8443/k0s?a=X@X", "https://***"),
        ("join H4sIAAAAX failed", "join *** failed"),
        (f"key {PEM.replace(SECRET, 'X')} refused", "key *** refused"),
    ],
)
def test_a_secret_is_masked_and_the_text_around_it_stays(text, masked):
    assert mask(text.replace("X", SECRET)) == masked
    assert mask(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "open /etc/k0s/token: no such file or directory",
        "https://token-server.example:8443/readyz",
        "--authorization-mode=Node,RBAC --enable-bootstrap-token-auth=true --token-file /etc/k0s/token",
        'Unsupported value: "a": supported values: "b", "c"',
        "unrecognized feature gate: LegacyServiceAccountTokenNoAutoGeneration",
        "basic authentication is not supported",
    ],
)
def test_what_explains_a_failure_is_not_masked(text):
    assert mask(text) == text


@pytest.mark.parametrize("count", [2, 3, 9])
def test_a_key_is_masked_wherever_the_quoted_lines_begin(count):
    lines = last_lines(f"reading\n{PEM}\nfailed", count)

    assert SECRET not in str(lines) and lines[-1] == "failed"


def test_each_of_many_known_secrets_is_masked_where_a_log_quotes_it():
    secrets = [f"{SECRET}-{number}" for number in range(5000)]
    data = {
        "logins": [{"password": each} for each in secrets],
        "log": [f"refused {each}." for each in secrets],
    }

    assert set(mask(data)["log"]) == {"refused ***."}


@pytest.mark.parametrize("piece", ["-eyJ", "a:", "://", "a ", "\\", "?a", "-----BEGIN ", "--a "])
def test_a_secret_is_found_after_a_megabyte_of_near_misses(piece):
    assert mask(piece * (2**20 // len(piece)) + f"\napi_key={SECRET}").endswith("\napi_key=***")
