"""A port's TLS certificate, which can be replaced while the port serves."""

import ssl
from pathlib import Path

from draftgate.base.errors import SetupError


class Certificate:
    def __init__(self, chain: Path, key: Path | None) -> None:
        self._chain, self._key = chain, key
        self.context = self._loaded_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    def __reduce__(self) -> tuple[type["Certificate"], tuple[Path, Path | None]]:
        """An SSL context cannot be pickled, so another process reads the files itself."""
        return Certificate, (self._chain, self._key)

    def reload(self) -> None:
        """Try the files on a scratch context first, since a failure leaves a context half changed."""
        self._loaded_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        self._loaded_into(self.context)

    def _loaded_into(self, context: ssl.SSLContext) -> ssl.SSLContext:
        files = " and ".join(str(each) for each in (self._chain, self._key) if each)
        try:
            # The empty passphrase keeps OpenSSL from prompting for one.
            context.load_cert_chain(self._chain, self._key, password=lambda: "")
        except ssl.SSLError as error:
            problem = "must be a PEM certificate and its own key, with no passphrase"
            raise SetupError(
                f"--tls-cert, --tls-key: {files} {problem} ({error.reason or error})"
            ) from None
        except OSError as error:
            raise SetupError(
                f"--tls-cert, --tls-key: cannot read {files}: {error.strerror}"
            ) from None
        return context
