"""Azurite, Microsoft's emulator of Azure Blob Storage, on loopback and over HTTPS."""

import base64
import hmac
import http.client
import os
import ssl
import subprocess
from contextlib import closing, suppress
from urllib.parse import quote, urlencode

from support.clouds import in_seconds
from support.cluster import Emulator, free_port

ACCOUNT, KEY = "testaccount", base64.b64encode(b"a key for tests").decode()


def shared_access_signature():
    """One that permits everything in the account."""
    fields = {"sp": "rwdlac", "ss": "b", "srt": "sco", "st": "", "se": in_seconds(3600)}
    fields |= {"sip": "", "spr": "", "sv": "2019-12-12"}
    signed = "\n".join([ACCOUNT, *fields.values(), ""]).encode()
    fields["sig"] = base64.b64encode(hmac.digest(base64.b64decode(KEY), signed, "sha256")).decode()
    return urlencode({name: value for name, value in fields.items() if value})


class Azurite(Emulator):
    def __init__(self, folder, authority, certificate, key):
        self.port, self.tls = free_port(), ssl.create_default_context(cafile=authority)
        self.url = f"https://127.0.0.1:{self.port}/{ACCOUNT}"
        command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        command += ["--cert", certificate, "--key", key, "--oauth", "basic"]
        command += ["--disableTelemetry", "--inMemoryPersistence", "--silent"]
        env = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}", "HOME": folder, "PATH": os.environ["PATH"]}
        with open(folder / "azurite.log", "wb") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)

    def is_ready(self):
        with suppress(OSError):
            self.create("ready")
            return True

    def create(self, container):
        self.send(f"{container}?restype=container&", b"", {})

    def put(self, container, key, content):
        self.send(f"{container}/{quote(key)}?", content, {"x-ms-blob-type": "BlockBlob"})

    def send(self, path, body, headers):
        with closing(http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls)) as link:
            link.request("PUT", f"/{ACCOUNT}/{path}{shared_access_signature()}", body, headers)
            with link.getresponse() as answer:
                assert answer.status == 201, answer.read()
