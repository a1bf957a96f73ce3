"""Secrets are masked in the log, the audit trail and, on request, output, however they are cut up."""

import json

import pytest

from firecell import TextEvent
from firecell._audit.masking import MASK
from support import Gateway
from support.hooks import write_config
from support.jupyter import Client, text_of

SECRET = "s3cret-value"
SETTINGS = f"[masking]\nvalues = ['{SECRET}']\npatterns = ['tok_[0-9]+']\n"
LETTER_BY_LETTER = f"for letter in 'a {SECRET} b tok_123': print(letter, end='', flush=True)"


def test_the_trail_is_always_masked_and_output_on_request(new_box, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRECELL_CONFIG", str(write_config(tmp_path, f"{SETTINGS}[audit]\npath = 'trail/db'")))
    with new_box() as box:
        assert box.run(LETTER_BY_LETTER).stdout == f"a {SECRET} b tok_123"
        *events, end = box.stream(LETTER_BY_LETTER, mask=True)
        assert events == [TextEvent(stream="stdout", text=end.execution.stdout)]
        assert end.execution.stdout == f"a {MASK} b {MASK}"
        code = f"import os, pandas; x = '{SECRET}'; os.system(f'touch {{x}}'); display(pandas.DataFrame({{x: [x]}}))"
        run = box.run(f"{code}; print('Z' + x[1:], end='\\r' + x[0]); raise KeyError(x)", mask=True)
        assert SECRET not in run.to_json()
        assert (run.results[0].table.rows, run.files[0].path, run.stdout) == ([[MASK]], MASK, MASK)
    assert MASK in box.audit()[1].code
    assert not any(SECRET.encode() in path.read_bytes() for path in (tmp_path / "trail").iterdir())


@pytest.mark.process_only
def test_an_operator_can_mask_all_output_and_the_log_is_masked(backend, tmp_path):
    (tmp_path / "key").write_text("the-credential")
    upstream = "name = 'api'\nurl = 'https://api.invalid'\nmethods = ['GET']\npaths = ['/']\ncredential_file = 'key'"
    config = write_config(tmp_path, f"{SETTINGS}outputs = true\n[[upstreams]]\n{upstream}")
    with Gateway(tmp_path, f"--backend={backend}", "--pool=0", f"--config={config}") as gateway:
        gateway.http.get("/v1/sandboxes", headers={"X-Request-Id": SECRET})
        with gateway.sandbox() as box, Client(gateway, box.info().kernel_id) as client:
            assert box.run("print('the-credential')").stdout == f"{MASK}\n"
            assert (
                text_of(client.run(f"{LETTER_BY_LETTER}\ndisplay('{SECRET}'); {{}}['{SECRET}']"))
                == f"a {MASK} b {MASK}"
            )
            assert SECRET not in json.dumps(client.seen)
    assert (SECRET in gateway.log.read_text(), MASK in gateway.log.read_text()) == (False, True)
