"""Run in fresh processes by test_devices.py: `worker.py` alone, or `worker.py PORT INDEX [die]`."""

import os
import re
import sys

import jax
import numpy as np

import jaxblr as blr
from jaxblr.parallel.datasets import program
from jaxblr.parallel.placement import local_mesh

hosts = len(sys.argv) > 1
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 1 if hosts else 8)
if hosts:
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(sys.argv[2]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
    )
    if sys.argv[2:] == ["1", "die"]:
        os._exit(1)

rng = np.random.default_rng(0)
X, y = rng.normal(size=(13, 31, 2)), rng.normal(size=(13, 31))
key = jax.random.key(0)


def fit(key, X, y):
    return blr.update(blr.reference_prior(2), X, y).mean, jax.random.normal(key)


statistics = blr.compress_chunks(X.reshape(-1, 2), y.ravel(), across_hosts=hosts)
whole = blr.condition(blr.reference_prior(2), statistics).mean
np.testing.assert_allclose(whole, np.linalg.lstsq(X.reshape(-1, 2), y.ravel())[0], atol=1e-5)
means, draws = blr.map_datasets(fit, X, y, key=key, across_hosts=hosts)
np.testing.assert_allclose(
    means, [np.linalg.lstsq(*d)[0] for d in zip(X, y, strict=True)], atol=1e-5
)
np.testing.assert_allclose(
    draws, [jax.random.normal(jax.random.fold_in(key, k)) for k in range(13)], 1e-6
)

if not hosts:
    compiled = program(fit, local_mesh(None), jax.random.key_impl(key))
    arguments = (
        np.zeros((8, 2), np.uint32),
        np.arange(16, dtype=np.uint32),
        *(np.resize(a, (16, *a.shape[1:])) for a in (X, y)),
    )
    assert len(compiled(*arguments)[0].sharding.device_set) == 8
    text = compiled.lower(*arguments).compile().as_text()
    assert not re.search("all-reduce|all-gather|all-to-all|collective-|reduce-scatter", text)
print("agreed")
