"""The arguments ``sha256`` and ``signature``: reading only the file that the caller meant.

A file can change between a check and a read, even through one descriptor. So it is copied once to
where no one else can reach it, and only that copy is checked and read. An entry of the cache is
such a copy, which all of its user's processes share.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
import tempfile
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from pt2kit.container.cache.folder import CachedFile
from pt2kit.container.files import File, access_error, label_of, path_of, wrong_digest
from pt2kit.container.opening import whole_file
from pt2kit.container.read_plan import read_ahead
from pt2kit.container.sources import FileSource, MemorySource, Source, WatchedFile, open_path
from pt2kit.container.urls import CacheDir, Stores, cache_folder
from pt2kit.errors import Pt2Error, WrongFileError, quote
from pt2kit.limits import DEFAULT_LIMITS, Progress

_DIGEST = re.compile(r"(?:sha256:)?([0-9a-f]{64})")
_LARGEST_BUNDLE = 64 << 20
_MAKE_ROOM = "Set TMPDIR to a folder that has room for a copy of it."


@dataclasses.dataclass(frozen=True)
class SignatureBundle:
    """Names an OpenSSF model signature of one archive, and who must have made it.

    Args:
        bundle: The file of the signature. Sign the ``.pt2`` file itself, and not its folder.
        public_key: The signer's key, as a PEM file.
        identity: In place of a key, the signer's Sigstore identity. That needs Sigstore's servers.
        issuer: The OIDC issuer of that identity.
    """

    bundle: File
    _: dataclasses.KW_ONLY
    public_key: File | None = None
    identity: str | None = None
    issuer: str | None = None

    def __post_init__(self) -> None:
        path_of(self.bundle, "read")
        if self.public_key is None:
            is_valid = bool(self.identity and self.issuer)
        else:
            path_of(self.public_key, "read")
            is_valid = self.identity is None and self.issuer is None
        if not is_valid:
            raise ValueError("A signature needs either a public key, or an identity and its issuer")


class Pin:
    """Turns the source of a file into one whose bytes have passed the checks and cannot change."""

    def __init__(
        self,
        sha256: str | None,
        signature: SignatureBundle | None,
        progress: Progress | None,
        cache_dir: CacheDir,
    ) -> None:
        if not isinstance(signature, SignatureBundle | None):
            raise TypeError(f"signature must be a pt2kit.SignatureBundle, not {quote(signature)}")
        match = _DIGEST.fullmatch(sha256.strip().lower()) if isinstance(sha256, str) else None
        if sha256 is not None and match is None:
            raise ValueError(f"sha256 must be 64 hexadecimal digits, not {quote(sha256)}")
        self.sha256 = match and match[1]
        self._signature = signature
        self.progress = progress
        self._cache_dir = cache_folder(cache_dir)

    def __call__(self, source: Source) -> Source:
        if self._cache_dir and self.sha256 and isinstance(source, WatchedFile) and source.path:
            from pt2kit.container.cache.fetching import Fetching

            with closing(source):
                self._copy(source, None)  # An entry with this digest says nothing of this file.
            source = Fetching(
                source.path,
                self._cache_dir,
                magic=b"PK",
                limits=DEFAULT_LIMITS,
                sha256=self.sha256,
                progress=None,
            ).open()
        if isinstance(source, CachedFile):  # It was opened by its digest, and has been checked.
            if self._signature is not None:
                _check_signature(source.label, source.path, self._signature)
            return source
        if self._signature is None and isinstance(source, MemorySource):
            self._copy(source, None)
            return source
        try:
            if self._signature is not None:
                return self._signed(source, self._signature)
            with tempfile.TemporaryFile() as file:
                self._copy(source, file)
                return FileSource(source.label, os.dup(file.fileno()))
        except OSError as error:
            if isinstance(error, Pt2Error):
                raise
            raise access_error(source.label, "copy it to check it", error, _MAKE_ROOM) from error
        finally:
            source.close()

    def _copy(self, source: Source, out: IO[bytes] | None) -> None:
        digest = hashlib.sha256()
        done = 0
        with read_ahead([source]):
            for chunk in source.chunks():
                if self.sha256:
                    digest.update(chunk)
                if out is not None:
                    out.write(chunk)
                done += len(chunk)
                if self.progress is not None:
                    self.progress(done, source.size)
        if out is not None:
            out.flush()
        if self.sha256 and (found := digest.hexdigest()) != self.sha256:
            raise wrong_digest(source.label, found, self.sha256)

    def _signed(self, source: Source, signature: SignatureBundle) -> Source:
        """Check the signature on a copy in a private folder, since the library takes only paths."""
        _signing_library()  # Before the copy, which may take long.
        with tempfile.TemporaryDirectory(prefix="pt2kit-", ignore_cleanup_errors=True) as name:
            archive = Path(name, "model.pt2")
            with open(archive, "wb") as file:
                self._copy(source, file)
            _check_signature(source.label, archive, signature)
            copy = open_path(str(archive), b"")
        copy.label = source.label
        return copy


def _check_signature(label: str, archive: Path, signature: SignatureBundle) -> None:
    config = _signing_library().verifying.Config()
    with tempfile.TemporaryDirectory(prefix="pt2kit-", ignore_cleanup_errors=True) as name:
        bundle = _fetched(signature.bundle, Path(name, "bundle"))
        key = _fetched(signature.public_key, Path(name, "key")) if signature.public_key else None
        _choose_signer(config, signature, key)
        try:
            config.verify(archive, bundle)
        except Exception as error:  # The library and those below it raise all kinds.
            raise _refusal(label, label_of(signature.bundle), error) from error


def pin_of(
    sha256: str | None,
    signature: SignatureBundle | None,
    progress: Progress | None = None,
    stores: Stores | None = None,
) -> Pin | None:
    """Return the check that these arguments ask for, if any. `stores` has the call's options."""
    if sha256 is None and signature is None:
        return None
    if stores is not None and isinstance(signature, SignatureBundle):
        signature = dataclasses.replace(
            signature,
            bundle=stores.bind(signature.bundle),
            public_key=stores.bind(signature.public_key),
        )
    return Pin(sha256, signature, progress, None if stores is None else stores.cache_dir)


def _signing_library() -> Any:
    try:
        import model_signing
    except ImportError as error:
        missing = error.name or "model_signing"
        problem = "A signature needs model-signing"
        if missing != "model_signing" or not isinstance(error, ModuleNotFoundError):
            problem += f", which cannot be imported ({error})"
        remedy = 'Install it and what it needs with: pip install "pt2kit[signing]"'
        raise ModuleNotFoundError(f"{problem}. {remedy}", name=missing) from error
    return model_signing


def _fetched(f: File, path: Path) -> Path:
    with whole_file(f) as source:
        if source.size > _LARGEST_BUNDLE:
            raise WrongFileError(
                f"{source.label}: is too large for a signature or a key.", "Check the path."
            )
        path.write_bytes(source.read(0, source.size))
    return path


def _choose_signer(config: Any, signature: SignatureBundle, key: Path | None) -> None:
    try:
        if key is not None:
            config.use_elliptic_key_verifier(public_key=key)
        else:
            config.use_sigstore_verifier(identity=signature.identity, oidc_issuer=signature.issuer)
    except Exception as error:
        problem = "Sigstore's trust root cannot be had"
        if signature.public_key is not None:
            problem = (
                f"{label_of(signature.public_key)}: is not an elliptic-curve public key as PEM"
            )
        raise ValueError(f"{problem} ({quote(str(error))}).") from error


def _refusal(archive: str, bundle: str, error: Exception) -> WrongFileError:
    if str(error).startswith("Signature mismatch"):
        return WrongFileError(
            f"{archive}: is not the file that {bundle} signs.",
            "Download it again. If it was changed on purpose, or its folder was signed, sign it.",
        )
    reason = quote(str(error) or type(error).__name__, 200)
    return WrongFileError(
        f"{archive}: {bundle} is not a signature by this signer ({reason}).",
        "Check the bundle and the key.",
    )
