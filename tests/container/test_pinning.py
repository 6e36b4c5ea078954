"""``sha256`` and ``signature``: only the file that was meant is read."""

import hashlib
import io
import os
import sys
import tempfile
import zipfile

import pytest
import torch
from cli.shell import command, error_of
from servers import web_server
from support import mlp, saved

import pt2kit
from pt2kit import SignatureBundle
from pt2kit.errors import MissingFileError, WrongFileError

X = torch.ones(3, 4)
GOOD, EVIL = saved(mlp(0), examples=True), saved(mlp(1), examples=True)
DIGEST = hashlib.sha256(GOOD).hexdigest()
LOADERS = [
    "load",
    "load_pt2",
    "load_module",
    "load_modules",
    "aoti_load_package",
    "load_package",
    "check",
    "open",
]


def answer(data):
    return pt2kit.load_module(io.BytesIO(data))(X)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The good archive. No copy of it may stay in the temporary folder."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    (path := tmp_path / "model.pt2").write_bytes(GOOD)
    yield path
    assert not [file for file in scratch.rglob("*") if file.is_file()] or os.name == "nt"


@pytest.mark.parametrize("loader", LOADERS)
def test_every_loader_refuses_another_file(loader, path):
    path.write_bytes(EVIL)
    for f in (path, io.BytesIO(EVIL)):
        with pytest.raises(
            WrongFileError, match=f"{hashlib.sha256(EVIL).hexdigest()}, not {DIGEST}"
        ):
            getattr(pt2kit, loader)(f, sha256=DIGEST)


@pytest.mark.parametrize("digest", [DIGEST, f"sha256:{DIGEST}", f" {DIGEST.upper()}\r\n"])
def test_a_digest_as_registries_and_shells_give_it(digest, path):
    with open(path, "rb") as file:
        for f in (path, file, io.BytesIO(GOOD), path.as_uri()):
            assert pt2kit.load_module(f, sha256=digest, mmap=True)(X).equal(answer(GOOD))
    assert pt2kit.verify(path, sha256=digest) and pt2kit.check(path, sha256=digest)


@pytest.mark.parametrize("digest", ["", DIGEST[:-1], f"md5:{DIGEST}", bytes.fromhex(DIGEST), False])
def test_what_is_no_digest_never_switches_the_check_off(digest, path):
    with pytest.raises(ValueError, match="64 hexadecimal"):
        pt2kit.load(path, sha256=digest)


def test_verify_looks_no_further_than_the_digest(path):
    path.write_bytes(b"PK, and damaged")
    assert [finding.kind for finding in pt2kit.verify(path, sha256=DIGEST).findings] == [
        "wrong file"
    ]
    zipfile.ZipFile(io.BytesIO(GOOD)).extractall(path.parent / "unpacked")
    with pytest.raises(WrongFileError, match="is a folder"):
        pt2kit.load(path.parent / "unpacked", sha256=DIGEST)


def swapper(path, is_in_place):
    """A ``progress`` that puts another file there once the last byte has been hashed."""

    def swap(done, total):
        if done == total == len(GOOD):
            if is_in_place:
                with open(path, "r+b") as file:
                    file.write(EVIL)
            else:
                path.with_suffix(".new").write_bytes(EVIL)
                path.unlink()
                path.with_suffix(".new").rename(path)

    return swap


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("is_in_place", [True, *[False] * (os.name != "nt")])
def test_a_file_swapped_after_the_check_is_never_run(path, is_in_place, mmap):
    swap = swapper(path, is_in_place)
    module = pt2kit.load_module(path, sha256=DIGEST, mmap=mmap, progress=swap)
    assert path.read_bytes() == EVIL and module(X).equal(answer(GOOD))
    assert not answer(EVIL).equal(answer(GOOD))


def test_a_server_that_changes_its_answer_is_read_once():
    class Fickle(io.BytesIO):
        def read(self, size=-1):
            data = super().read(size)
            if self.tell() == len(GOOD):
                self.getbuffer()[:] = EVIL
            return data

    assert pt2kit.load_module(Fickle(GOOD), sha256=DIGEST)(X).equal(answer(GOOD))


@pytest.fixture
def sign(path):
    """Signs a file or a folder with a new key, and returns the bundle and the public key."""
    model_signing = pytest.importorskip("model_signing")
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import ec

    def sign(target, name="signer"):
        key, pem = ec.generate_private_key(ec.SECP256R1()), forms.Encoding.PEM
        private, public, bundle = (path.parent / f"{name}.{end}" for end in ("key", "pub", "sig"))
        private.write_bytes(key.private_bytes(pem, forms.PrivateFormat.PKCS8, forms.NoEncryption()))
        public.write_bytes(
            key.public_key().public_bytes(pem, forms.PublicFormat.SubjectPublicKeyInfo)
        )
        model_signing.signing.Config().use_elliptic_key_signer(private_key=private).sign(
            target, bundle
        )
        return bundle, public

    return sign


def test_a_signature_holds_for_the_bytes_under_any_name(path, sign):
    bundle, key = sign(path)
    signature = SignatureBundle(bundle, public_key=key)
    assert pt2kit.verify(io.BytesIO(GOOD), signature=signature, sha256=DIGEST)
    in_memory = SignatureBundle(io.BytesIO(bundle.read_bytes()), public_key=key.as_uri())
    swap = swapper(path, is_in_place=True)
    module = pt2kit.load_module(path, signature=in_memory, mmap=True, progress=swap)
    assert path.read_bytes() == EVIL and module(X).equal(answer(GOOD))
    for loader in LOADERS:
        with pytest.raises(WrongFileError, match="is not the file that .*signer.sig signs"):
            getattr(pt2kit, loader)(path, signature=signature)


def test_a_signature_is_checked_on_the_caches_own_copy(path, sign, tmp_path):
    bundle, key = sign(path)
    options = {
        "signature": SignatureBundle(bundle, public_key=key),
        "cache_dir": tmp_path / "cache",
    }
    with web_server() as server:
        assert pt2kit.load_module(server.put("a", GOOD), **options)(X).equal(answer(GOOD))
        with pytest.raises(WrongFileError, match="is not the file that"):
            pt2kit.load_module(server.put("a", EVIL), **options)


def test_what_is_not_this_signers_signature_is_refused(path, sign):
    (bundle, key), (forged, _) = sign(path), sign(path, "other")
    (folder := path.parent / "repository").mkdir()
    (folder / "model.pt2").write_bytes(GOOD)
    for pair in ((forged, key), (key, key), sign(folder, "whole")):
        with pytest.raises(WrongFileError):
            pt2kit.load(path, signature=SignatureBundle(pair[0], public_key=pair[1]))
    with pytest.raises(ValueError, match="not an elliptic-curve public key"):
        pt2kit.verify(path, signature=SignatureBundle(key, public_key=bundle))
    with pytest.raises(MissingFileError, match="absent.sig"):
        pt2kit.verify(path, signature=SignatureBundle(path.parent / "absent.sig", public_key=key))
    with pytest.raises(MissingFileError):
        pt2kit.load(
            path, signature=SignatureBundle(path.parent / "absent", identity="a", issuer="b")
        )
    for signer in ({}, {"identity": "a"}, {"public_key": key, "identity": "a", "issuer": "b"}):
        with pytest.raises(ValueError, match="either a public key"):
            SignatureBundle(bundle, **signer)
    with pytest.raises(TypeError, match="SignatureBundle"):
        pt2kit.load(path, signature=bundle)


def test_an_identity_goes_to_the_librarys_sigstore_verifier(path, sign, monkeypatch):
    """That verifier needs Sigstore's servers, so the key's takes its place."""
    from model_signing.verifying import Config

    (bundle, key), asked = sign(path), []

    def use_key(self, **identity):
        asked.append(identity)
        return self.use_elliptic_key_verifier(public_key=key)

    monkeypatch.setattr(Config, "use_sigstore_verifier", use_key)
    signature = SignatureBundle(bundle, identity="release", issuer="https://issuer.example")
    assert pt2kit.verify(path, signature=signature)
    assert not pt2kit.verify(io.BytesIO(EVIL), signature=signature)
    assert asked[0] == {"identity": "release", "oidc_issuer": "https://issuer.example"}


def test_the_command(path, sign):
    bundle, key = sign(path)
    for name in ("verify", "run", "check"):
        command(
            name, "-", "--sha256", DIGEST, "--signature", bundle, "--public-key", key, stdin=GOOD
        )
        assert "needs --signature" in error_of(name, path, "--public-key", key)
    assert "wrong file" in command("verify", "-", "--sha256", DIGEST, stdin=EVIL, status=1).out
    for name in ("run", "check"):
        assert "SHA-256" in error_of(name, "-", "--sha256", DIGEST, stdin=EVIL)


def test_the_error_names_a_module_that_the_signing_library_lacks(path, tmp_path, monkeypatch):
    (tmp_path / "model_signing.py").write_text("import an_undeclared_dependency\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "model_signing", raising=False)
    with pytest.raises(ModuleNotFoundError, match="an_undeclared_dependency") as caught:
        pt2kit.verify(path, signature=SignatureBundle(path, public_key=path))
    assert caught.value.name == "an_undeclared_dependency"
