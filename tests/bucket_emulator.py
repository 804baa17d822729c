"""Runs gcp-storage-emulator on loopback, with the bucket `tests`."""

import collections
import contextlib
import http.server
import json
import socket

import fsspec
import pytest
from gcp_storage_emulator.server import create_server
from gcp_storage_emulator.storage import Storage


@contextlib.contextmanager
def start_emulator():
    """Yields the number of uploads to each object name."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, options = f"127.0.0.1:{port}", {"token": "anon", "project": "tests"}
    upload_counts = collections.Counter()

    def count_uploads(create):
        def wrapper(storage, bucket_name, object_name, *arguments, **keywords):
            upload_counts[object_name] += 1
            return create(storage, bucket_name, object_name, *arguments, **keywords)

        return wrapper

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setattr(http.server.HTTPServer, "request_queue_size", 128)  # a dropped connection is retried after 1 s
        stack.enter_context(create_server("127.0.0.1", port, True, default_bucket="tests"))
        patch.setattr(Storage, "create_file", count_uploads(Storage.create_file))
        patch.setattr(Storage, "_write_config_to_file", lambda _: None)  # it would serialise all objects on each upload
        # Only gcsfs should connect. TensorStore and the credential lookups are redirected as a safeguard.
        for name in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
            patch.setenv(name, f"http://{address}")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            patch.setenv(name, address)
        patch.setenv("FSSPEC_GCS", json.dumps(options))
        patch.setitem(fsspec.config.conf, "gcs", options)
        yield upload_counts
