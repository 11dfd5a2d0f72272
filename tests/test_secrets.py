"""No text of the user's, and no credential, leaves the job by default. All secrets here are made up."""

import enum
import os
import subprocess
import types

import pytest
import torch

import torch_otel
from support.models import compiled
from torch_otel_exporters import credentials

X = torch.ones(2)
MARK = "zq" + "7x"  # in two parts, so that no source line holds it


def exported(jobs):
    assert torch_otel.flush(120)
    files = "".join(file.read_text() for file in jobs.runs.rglob("*.jsonl"))
    return files + repr(torch_otel.compilations())


def by_length(x, value):
    return x + len(value)


def by_items(x, value):
    return x + sum(item for item in value.values())


def by_attribute(x, value):
    return x + 1 if value.api_key else x


def by_member(x, value):
    return x + 1 if value[0] in value[1] else x


TEXTS = {
    "text": (by_length, lambda secret: secret),
    "bytes": (by_length, str.encode),
    "long": (by_length, lambda secret: f"{secret} " * 9000),
    "quotes": (by_length, lambda secret: f"it's \"{secret}\" # to '{secret}\\"),
    "like a guard": (
        by_length,
        lambda secret: f'len({secret}) is x.size()[0] File "{secret}.py", line 1, in f',
    ),
    "tuple": (lambda x, value: x + len(value[0]), lambda secret: (secret, secret)),
    "set": (by_length, lambda secret: frozenset({secret, "a"})),
    "key": (by_items, lambda secret: {secret: 1}),
    "tensor under a key": (by_items, lambda secret: {f"{MARK} a": torch.ones(len(secret), 1)}),
    "number under a key": (by_items, lambda secret: {MARK: len(secret)}),
    "member": (by_member, lambda secret: (secret, {secret: 1})),
    "attribute": (by_attribute, lambda secret: types.SimpleNamespace(api_key=secret)),
    "enum": (lambda x, value: x + len(value.value), lambda secret: enum.Enum("E", {"A": secret}).A),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_no_text_is_in_a_recompiles_cause(record, jobs, kind):
    function, make = TEXTS[kind]
    record()
    for secret in (f"{MARK}a", f"{MARK}bb", f"{MARK}ccc"):
        compiled(function)(X, make(secret))
    assert any(found.recompile for found in torch_otel.compilations())
    assert MARK not in exported(jobs)


@pytest.mark.parametrize(
    ("capture_text", "detail"),
    [
        (None, "value changed from <str of length 5> to <str of length 12>"),
        (True, "value changed from 'hello' to 'good morning'"),
    ],
)
def test_text_is_described_unless_it_is_asked_for(record, capture_text, detail):
    record(capture_text=capture_text)
    for text in ("hello", "good morning"):
        compiled(by_length)(X, text)
    assert torch_otel.compilations()[-1].cause_detail == detail


def test_a_key_that_the_source_spells_is_a_name(record):
    record()
    for rows in (2, 3):
        compiled(by_items)(X, {"input_ids": torch.ones(rows, 2)})
    last = torch_otel.compilations()[-1]
    assert last.cause_detail == "value['input_ids'].shape[0] changed from 2 to 3"


@pytest.mark.parametrize("capture_text", [None, True])
def test_a_secret_variable_is_named_and_never_shown(record, jobs, monkeypatch, capture_text):
    monkeypatch.setenv("HF_TOKEN", f"{MARK}-one")
    record(capture_text=capture_text)
    function = compiled(lambda x: x + 1 if os.environ.get("HF_TOKEN") else x)
    function(X)
    monkeypatch.setenv("HF_TOKEN", f"{MARK}-two")
    function(X)
    assert "os.environ['HF_TOKEN'] changed" in torch_otel.compilations()[-1].cause_detail
    assert MARK not in exported(jobs)


def test_dynamos_errors_quote_no_text(record, jobs):
    def breaks(x, text):
        os.getpid()
        print(text)
        return x + 1

    def prints(x, text):
        print(text)
        return x + 1

    record()
    compiled(breaks)(X, MARK)
    with pytest.raises(Exception, match="print"), torch_otel.step():
        compiled(prints, fullgraph=True)(X, MARK)
    compiled(by_length)(X, MARK)
    with (
        pytest.raises(Exception, match=MARK),
        torch_otel.step(),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        compiled(by_length)(X, MARK * 2)
    assert MARK not in exported(jobs)


def test_an_exceptions_message_stack_and_status_are_masked(record, jobs, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", f"{MARK}-pass")
    record()
    monkeypatch.delenv("DB_PASSWORD")
    with pytest.raises(OSError), torch_otel.step():
        try:
            subprocess.run(["false", f"--token={MARK}"], check=True)
        except subprocess.CalledProcessError as error:
            url = f"https://user:{MARK}@127.0.0.1/x?sig={MARK}"
            raise OSError(f"{'.' * 2030} {url} as {MARK}-pass") from error
    assert MARK not in exported(jobs)
    (event,) = record.spans.one("torch.step").events_named("exception")
    assert event["exception.message"].endswith("https://user:***@127.0.0.1/x?*** as ***")


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me:%s@db:5432/x",
        "redis://:p@ss/%s@db",
        "https://%s@github.com/a/b.git",
        "Max retries exceeded with url: /model?X-Amz-Signature=%s&b=1 (Caused by",
        "Authorization: Basic %s",
        "{'Authorization': 'Token %s', 'Accept': '*/*'}",
        "[('authorization', 'Bearer %s')]",
        "Invalid header value b'Bearer aaaa%s\\n'",
        "Cookie: a=1; session=%s",
        "X-Api-Key: %s",
        'login(token="a b %s")',
        '{"client_secret": "%s"}',
        '{\\"password\\": \\"%s\\"}',
        "AWS_SECRET_ACCESS_KEY=%s",
        "AccountKey=%s;Endpoint=x",
        "Command '['curl', '--api-key', '%s']' returned 1",
        "mysql --password %s -h db",
        "curl -u bob:%s https://h",
        "DRIVER=x;PWD=a;%s;UID=me",
        "auth=('bob', '%s')",
        "{'api_keys': ['a', '%s']}",
        "[('x-api-key', '%s')]",
        "postgres://bob@corp.com:a'%s@h",
        "https://h/x?%s",
        "Incorrect API key provided: %s.",
        "invalid token '%s'",
        "os.environ['HF_TOKEN'] = '%s'",
        "bad key hf_aaaaaaaaaaaaaaaaaaaa%s",
        "-----BEGIN RSA PRIVATE KEY-----\n%s\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_credential_is_masked(text):
    assert MARK not in credentials.masked(text % MARK)


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512, pad_token_id=0, tokenizer='gpt2', author=me",
        "KeyError: 'labels'",
        "Expected shape [2, 3] at http://127.0.0.1:8000/v1/a@b, is it right?",
        "Basic indexing is not supported",
        "parallelism is false in /tmp",
    ],
)
def test_other_text_is_left_as_it_is(text, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setenv("TOKEN_TYPE", "labels")
    assert credentials.masked(text) == text
