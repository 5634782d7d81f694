"""The batch sizes that get a CUDA graph. A step is padded to the next one."""

from bisect import bisect_left

from engine.kernels.attention import Shape

GRAPH_TOKENS = 2048  # A larger step keeps the device busy for longer than its launches take.
GRAPH_PREFILLS = 32
LEAST_SHARING = 8
LEAST_DECODES = 16
MOST_WITH_SHORT_RUNS = 512
# Each graph adds to the start-up, and cuBLAS is no quicker at the sizes between these.
LARGE_SIZES = [256, 320, *range(384, 4096, 128)]
DECODE_SIZES = [1, 2, 4, 8, *range(16, 256, 16), *LARGE_SIZES]
SAMPLE_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 192, *LARGE_SIZES]
MIXED_SIZES = [32, *range(64, 1024, 64), *range(1024, GRAPH_TOKENS, 128)]


def most_decodes(max_samples: int, token_budget: int) -> int:
    """Short runs of forced or guessed tokens count as several decodes."""
    with_short_runs = min(2 * max_samples, MOST_WITH_SHORT_RUNS)
    return min(max(max_samples, with_short_runs, LEAST_DECODES), token_budget)


class Shapes:
    def __init__(self, max_samples: int, token_budget: int, *, graphs: bool, shares: bool) -> None:
        self.max_decodes = most_decodes(max_samples, token_budget)
        self.samples: list[int] = []
        self._max_prefills = min(max_samples, GRAPH_PREFILLS)
        self._decodes: list[int] = []
        self._sharing: list[int] = []
        self._mixed: list[int] = []
        if graphs:
            self.samples = _up_to(SAMPLE_SIZES, max_samples)
            self._decodes = _up_to(DECODE_SIZES, self.max_decodes)
            self._mixed = _up_to(MIXED_SIZES, min(GRAPH_TOKENS, token_budget))
        if shares:
            self._sharing = [size for size in self.samples if size >= LEAST_SHARING]
        self._recorded = frozenset(self.all())

    def all(self) -> list[Shape]:
        """Largest first, so that the later graphs fit the memory of the earlier."""
        shapes = [_decode_shape(size, shares=False) for size in self._decodes]
        shapes += [_decode_shape(size, shares=True) for size in self._sharing]
        shapes += [self._mixed_shape(size, shares=False) for size in self._mixed]
        if self._sharing:
            shapes += [self._mixed_shape(size, shares=True) for size in self._mixed]
        return sorted(shapes, reverse=True)

    def has_graph(self, shape: Shape) -> bool:
        return shape in self._recorded

    def fit(self, tokens: int, decodes: int, prefills: int, *, shares: bool) -> Shape:
        if shares and not prefills and (size := _next(self._sharing, decodes)):
            return _decode_shape(size, shares=True)
        if not prefills and (size := _next(self._decodes, decodes)):
            return _decode_shape(size, shares=False)
        if 0 < prefills <= self._max_prefills and (size := _next(self._mixed, tokens)):
            return self._mixed_shape(size, shares=shares and bool(self._sharing))
        return Shape(tokens, decodes, prefills, shares)

    def fit_samples(self, samples: int) -> int:
        return _next(self.samples, samples) or samples

    def _mixed_shape(self, tokens: int, *, shares: bool) -> Shape:
        return Shape(tokens, min(tokens, self.max_decodes), self._max_prefills, shares)


def _decode_shape(size: int, *, shares: bool) -> Shape:
    return Shape(tokens=size, decodes=size, prefills=0, shares=shares)


def _up_to(sizes: list[int], last: int) -> list[int]:
    return [*(size for size in sizes if size < last), last]


def _next(sizes: list[int], size: int) -> int | None:
    return sizes[bisect_left(sizes, size)] if sizes and size <= sizes[-1] else None
