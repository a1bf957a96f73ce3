"""Snapshots of 2c4325e hold no OCI spec, and a later runsc restores them only with the one that they had."""

import hashlib
import json

import pytest

from firecell._backends.gvisor import runsc


@pytest.mark.parametrize(("has_data", "digest"), [(False, "ae5b380afa5370e2"), (True, "9cde7acbca133542")])
def test_the_spec_for_snapshots_without_one_is_that_of_the_release(has_data, digest):
    spec = json.dumps(json.loads(runsc.oci_spec(runsc.Features(has_data=has_data))), sort_keys=True)
    assert hashlib.sha256(spec.encode()).hexdigest()[:16] == digest
