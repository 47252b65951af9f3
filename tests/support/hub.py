"""A Hugging Face hub on the loopback interface, with a cache of its own."""

import contextlib
import hashlib
import urllib.parse

import transformers
from huggingface_hub import constants, file_download

from tests.support.server import answering, send


class Hub:
    def __init__(self):
        self.commits, self.refs, self.refusals, self.is_down = {}, {}, {}, False

    def publish(self, repository, folder, ref="main"):
        """Returns the commit."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repository, commit] = files
        self.refs[repository, ref] = commit
        return commit

    def answer(self, request):
        repository, _, rest = request.path[1:].partition("/resolve/")
        revision, _, file = (urllib.parse.unquote(part) for part in rest.partition("/"))
        commit = self.refs.get((repository, revision), revision)
        body = self.commits.get((repository, commit), {}).get(file)
        if self.is_down:
            send(request, status=530)
        elif file in self.refusals:
            send(request, status=403, X_Error_Code=self.refusals[file])
        elif (repository, "main") not in self.refs:
            send(request, status=404, X_Error_Code="RepoNotFound")
        elif (repository, commit) not in self.commits:
            send(request, status=404, X_Error_Code="RevisionNotFound")
        elif body is None:
            send(request, status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        else:
            headers = {"X_Repo_Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content_Length": len(body)}
            send(request, body if request.command == "GET" else b"", **headers)


@contextlib.contextmanager
def mock_hub(cache, monkeypatch):
    hub = Hub()
    with answering(hub.answer) as server:
        hub.requests = server.requests
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # huggingface_hub 0.x keeps a copy in the second
            monkeypatch.setitem(vars(module), "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert file_download.hf_hub_url("o/a", "config.json").startswith(server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setitem(vars(transformers.utils), "TRANSFORMERS_CACHE", None)
        yield hub
