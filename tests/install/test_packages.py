"""What `cmake --install`, the .deb and the tarball hold. fresh-root, beside this, tries them in a bare system."""

import re
import subprocess
from pathlib import Path

import pytest

from launch.deployment import answer
from launch.tiny_model import write_tiny_model
from support.programs import BUILD

pytestmark = pytest.mark.skipif(not (BUILD / "CPackConfig.cmake").exists(), reason="a bundle cannot be packaged")

MODULES = {f"lib/sluice/{module.name}" for module in BUILD.glob("lib/sluice/libsluice_*.so")}
LICENSES = "share/doc/sluice/licenses"


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def files_in(prefix):
    return {str(path.relative_to(prefix)) for path in prefix.rglob("*") if not path.is_dir()}


def pack(folder, *flags):
    output = run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder, *flags)
    assert "Warning" not in output
    (package,) = folder.glob("sluice*")
    return package


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("installed") / "with space"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    return prefix


@pytest.fixture(scope="module")
def deb(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("deb"), "-G", "DEB", "-D", "CPACK_DEBIAN_COMPRESSION_TYPE=zstd")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The tarball, moved to a path with a space. zstd takes less time than the usual gzip."""
    folder = tmp_path_factory.mktemp("tarball")
    tarball = pack(folder, "-G", "TZST")
    subprocess.run(["cmake", "-E", "tar", "xf", tarball], cwd=folder, check=True)
    return (folder / tarball.name.removesuffix(".tar.zst")).rename(folder / "with space")


def test_layout(installed):
    files = files_in(installed)
    assert {name for name in files if not name.startswith("share/doc/sluice/")} == MODULES | {
        "bin/sluice",
        "bin/sluice-node",
        "lib/systemd/system/sluice.service",
        "lib/systemd/system/sluice-nvidia.service",
        "share/bash-completion/completions/sluice",
        "share/fish/vendor_completions.d/sluice.fish",
        "share/man/man1/sluice.1.gz",
        "share/zsh/site-functions/_sluice",
        "share/zsh/vendor-completions/_sluice",
    }
    assert "SLUICE(1)" in run("mandoc", "-T", "ascii", installed / "share/man/man1/sluice.1.gz")
    assert "share/doc/sluice/deploy/systemd/sluice.yaml" in files
    assert "Kazuho Oku" in (installed / LICENSES / "xgrammar.txt").read_text()
    assert "Troy D. Hanson" in (installed / LICENSES / "uthash.txt").read_text()
    assert (f"{LICENSES}/cuda-runtime.txt" in files) == ("lib/sluice/libsluice_cuda.so" in files)


def test_deb_holds_the_install_and_requires_only_the_programs_libraries(deb, installed, tmp_path):
    run("dpkg-deb", "--extract", deb, tmp_path)
    assert files_in(tmp_path) == {f"usr/{name}" for name in files_in(installed)}
    version = run("dpkg-deb", "--field", deb, "Version")
    assert run(tmp_path / "usr/bin/sluice", "--version") == f"sluice {version}"

    required = run("dpkg-deb", "--field", deb, "Depends", "Pre-Depends", "Recommends")
    for package in ("libc6", "libcurl4", "libzmq5", "ca-certificates"):
        assert package in required
    assert not re.search("mpi|ucx|cuda|cublas|nccl|nvidia|python|-dev", required)
    assert ("openmpi-bin" in run("dpkg-deb", "--field", deb, "Suggests")) == ("lib/sluice/libsluice_mpi.so" in MODULES)


def test_tarball_adds_libraries_and_their_notices(unpacked, installed):
    assert files_in(installed) < files_in(unpacked)
    libraries = {Path(name).name for name in files_in(unpacked) - files_in(installed) if name.startswith("lib/")}
    assert {"libzmq.so.5", "libcurl.so.4"} <= libraries
    assert not [name for name in libraries if re.match(r"lib(c\.|mpi|uc[pst]|cublas|nccl|cmocka)", name)]
    sources = (unpacked / LICENSES / "sources.txt").read_text()
    for name in libraries:
        assert "copyright" in (unpacked / LICENSES / f"{name}.txt").read_text(errors="replace").lower()
        assert re.search(rf"^{re.escape(name)}: [a-z]\S+ \d", sources, re.MULTILINE)


def test_tarball_is_stripped_and_small(unpacked):
    for name in {"bin/sluice"} | MODULES:
        assert not re.search(r" \.(symtab|debug_info) ", run("readelf", "--sections", "--wide", unpacked / name))
    assert sum((unpacked / name).stat().st_size for name in files_in(unpacked)) < 100e6


def test_tarball_serves_through_a_link_with_its_own_libraries(unpacked, serve, tmp_path):
    link = tmp_path / "sluice"
    link.symlink_to(unpacked / "bin/sluice")
    server = serve("--skip-tokenizer-init", model=write_tiny_model(tmp_path / "model"), command=(link, "serve"))
    assert answer(server)
    loaded = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert f"{unpacked}/lib/sluice/libzmq.so.5" in loaded
    assert f"{unpacked}/lib/sluice/libsodium.so" in loaded  # which only libzmq needs
    assert f"{BUILD}/" not in loaded
