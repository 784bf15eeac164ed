"""An encoder's metrics."""

from prometheus_client import Counter, Gauge

from tilewire.serving.metrics import REGISTRY


def _gauge(name: str, text: str) -> Gauge:
    return Gauge(f"tilewire_encoder_{name}", text, registry=REGISTRY)


QUEUED_TILES = _gauge("queued_tiles", "Tiles that a decoder waits for.")
STAGED_TILES = _gauge("staged_tiles", "Tiles that count against --max-queued-tiles.")
STAGED_BYTES = _gauge("staged_bytes", "Size of the staged image files.")
CACHE_BYTES = _gauge("cache_bytes", "Size of the cached embeddings.")
BUSY_SECONDS = Counter(
    "tilewire_encoder_busy_seconds",
    "Time in which any pass of the tower was under way.",
    registry=REGISTRY,
)
TILES = Counter(
    "tilewire_encoder_tiles",
    "Tiles by where they came from: the cache, a shared encode or a finished pass of the tower.",
    ["source"],
    registry=REGISTRY,
)
FROM_CACHE, FROM_SHARED, FROM_TOWER = map(TILES.labels, ("cache", "shared", "tower"))
