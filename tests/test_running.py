"""Devices, hosts and checkpoints: the results must not depend on them."""

import functools
import importlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import analyses
import jax
import numpy as np
import pytest

import jaxpkpd as pk
from jaxpkpd.batch import checkpoint, place
from jaxpkpd.batch.nested import map_chunks

alone = functools.cache(analyses.everything)


def launch(environment, *arguments):
    return subprocess.Popen([sys.executable, analyses.__file__, *map(str, arguments)], env=environment)


def assert_as_alone(found, rtol):
    for name, expected in alone().items():
        np.testing.assert_allclose(found[name], expected, rtol=rtol, err_msg=name)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def test_eight_devices_agree_with_one(environment, tmp_path):
    assert launch(environment, "devices", tmp_path / "found.npz").wait() == 0
    assert_as_alone(found := np.load(tmp_path / "found.npz"), rtol=1e-7)
    for name in ("narrow", "kernel"):
        np.testing.assert_allclose(found[name], alone()["simulate"], rtol=1e-7)
    assert str(found["way"]).endswith("by XLA on 8 CPU devices")


def test_two_processes_agree_with_one_and_notice_different_data(environment, tmp_path):
    address = free_address()
    hosts = [launch(environment, "host", tmp_path / f"{rank}.npz", rank, address) for rank in (0, 1)]
    assert [host.wait() for host in hosts] == [0, 0]
    for rank in (0, 1):
        assert_as_alone(found := np.load(tmp_path / f"{rank}.npz"), rtol=1e-7)
        assert "not running the same analysis" in str(found["refusal"])


class Killed(BaseException):
    """Nothing handles this, so only what is already on disk survives it."""


@pytest.mark.parametrize(
    ("name", "home", "size"),
    [
        ("simulate", "individual.simulate", 10),
        ("fit", "individual.fit", 20),
        ("sample", "posterior.run", 40),
        ("dose_response", "doseresponse.analysis", 10),
    ],
)
def test_a_killed_batch_goes_on_with_the_same_results(name, home, size, tmp_path, monkeypatch):
    expected, folder, saves, plain = alone()[name], tmp_path / "place", [], checkpoint.Entry.save

    def save(self, **arrays):
        saves.append(plain(self, **arrays))
        if len(saves) == 2:
            raise Killed

    monkeypatch.setattr(importlib.import_module(f"jaxpkpd.{home}"), "_PART", size)  # four parts of 10 subjects
    monkeypatch.setattr(checkpoint, "_EVERY", -1)
    monkeypatch.setattr(checkpoint.Entry, "save", save)
    with pytest.raises(Killed), pk.running(checkpoint=folder):
        getattr(analyses, name)()
    assert len(os.listdir(folder)) == 2
    with pk.running(checkpoint=folder):
        np.testing.assert_allclose(getattr(analyses, name)(), expected, rtol=1e-12)
    assert len(saves) == 3 and not folder.exists()


def test_a_checkpoint_is_not_used_for_an_edited_class_nor_if_damaged(tmp_path, monkeypatch):
    def simulate(factor):
        class Line(pk.Model):
            def outputs(self, t, state, covariates):
                return {"y": factor * t}

        return pk.simulate(Line(), pk.study([1.0], subjects=3))["y"].ravel().tolist()

    monkeypatch.setattr(importlib.import_module("jaxpkpd.individual.simulate"), "_PART", 1)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(KeyboardInterrupt), pk.running(checkpoint=tmp_path):
        assert simulate(2.0) == [2] * 3
        raise KeyboardInterrupt
    (entry,) = tmp_path.glob("*.npz")  # the subjects are alike
    entry.write_bytes(entry.read_bytes()[:50])
    with pk.running(checkpoint=tmp_path):
        assert simulate(2.0) == [2] * 3 and simulate(3.0) == [3] * 3
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_small_jobs_stay_on_the_cpu_and_only_large_ones_on_a_recent_card_get_the_kernel(monkeypatch):
    class Card:
        platform = "gpu"

    cpu, cards = jax.devices("cpu")[:1], (Card(), Card())
    monkeypatch.setattr(jax, "local_devices", lambda backend: cpu if backend == "cpu" else cards)
    for capability, wanted, rows, expected in [
        ("9.0", True, 100, ""),
        ("9.0", True, 10**4, "by XLA on 2 GPU devices"),
        ("9.0", True, 10**6, "in one kernel on 2 GPU devices"),
        ("8.6", True, 10**6, "by XLA on 2 GPU devices"),
        ("9.0", None, 10**6, "by XLA on 2 GPU devices"),
    ]:
        Card.compute_capability = capability
        with pk.running(kernel=wanted):
            assert str(place.place_for(rows, kernel=True)) == expected


def test_large_matrices_on_every_core_do_not_hang():
    """Batched, these would each wait for XLA's threads, on one of those threads."""

    def inverse(matrix):
        return jax.lax.fori_loop(0, 9, lambda _, it: jax.numpy.linalg.inv(it), matrix)

    matrices = np.random.default_rng(0).standard_normal((256, 60, 60)) + 20 * np.eye(60)
    np.testing.assert_allclose(map_chunks(inverse, matrices, cores=8), np.linalg.inv(matrices), atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"devices": "gpu"}, "a list of JAX devices"), ({"kernel": 1}, "True or False"), ({"checkpoint": 3}, "a folder")],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(pk.InputError, match=message), pk.running(**options):
        pass


CONFIG = 'data = "study.csv"\n[model]\nequations = "y = DV0 * t"\n'


def test_the_command_shares_a_job_between_two_processes(environment, tmp_path):
    analyses.TABLE.assign(DV0=analyses.TABLE["ID"]).to_csv(tmp_path / "study.csv", index=False)
    (tmp_path / "study.toml").write_text(CONFIG)
    address, command = free_address(), [sys.executable, "-m", "jaxpkpd", "simulate", "study.toml", "--hosts"]
    environment |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    environment |= {"JAX_NUM_PROCESSES": "2", "XDG_CACHE_HOME": str(tmp_path)}
    hosts = [
        subprocess.Popen(command, env=environment | {"JAX_PROCESS_ID": rank}, cwd=tmp_path, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    assert [b"Results are in" in host.communicate()[0] for host in hosts] == [True, False]
    found = np.loadtxt(Path(tmp_path, "results/study-simulate/predictions.csv"), delimiter=",", skiprows=1)
    np.testing.assert_array_equal(found[:, 2], analyses.TABLE["ID"] * analyses.TABLE["TIME"])
