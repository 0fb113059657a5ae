"""Folds the bodies of push notifications into a task, as plain JSON."""

from typing import Any

Json = dict[str, Any]


def fold(task: Json, body: Json) -> Json:
    """The task after this body. Start with {}. Neither argument is changed."""
    if body.get("kind") == "task":  # protocol 0.3 always sends the whole task, in its own spelling
        return body
    if "task" in body:
        return dict(body["task"])
    if update := body.get("statusUpdate"):
        return _ids(update) | task | {"status": update["status"]} | _metadata(task, update)
    if update := body.get("artifactUpdate"):
        return _ids(update) | task | {"artifacts": _artifacts(task.get("artifacts", []), update)}
    return task


def _artifacts(before: list[Json], update: Json) -> list[Json]:
    artifacts = {artifact.get("artifactId"): artifact for artifact in before}
    new = update["artifact"]
    artifact_id = new.get("artifactId")
    if not update.get("append"):
        artifacts[artifact_id] = new
    elif old := artifacts.get(artifact_id):  # a chunk whose start was missed is of no use: the whole will follow
        artifacts[artifact_id] = old | {"parts": old.get("parts", []) + new.get("parts", [])} | _metadata(old, new)
    return list(artifacts.values())


def _ids(update: Json) -> Json:
    return {"id": update.get("taskId"), "contextId": update.get("contextId")}


def _metadata(old: Json, new: Json) -> Json:
    return {"metadata": old.get("metadata", {}) | new["metadata"]} if "metadata" in new else {}
