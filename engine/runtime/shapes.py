"""The batch sizes that get a CUDA graph. A step is padded to the next one."""

from bisect import bisect_left

from engine.kernels.attention import Shape

GRAPH_TOKENS = 2048  # A larger step keeps the device busy for longer than its launches take.
GRAPH_PREFILLS = 32
LEAST_SHARING = 8


class Shapes:
    def __init__(self, max_samples: int, token_budget: int, graphs: bool, shares: bool) -> None:
        # Short runs of forced or guessed tokens count as several decodes.
        self.max_decodes = min(max(2 * max_samples, 16), token_budget)
        self._max_prefills = min(max_samples, GRAPH_PREFILLS)
        self._decodes: list[int] = []
        self._sharing: list[int] = []
        self._mixed: list[int] = []
        self.samples: list[int] = []
        if graphs:
            small = [1, 2, 4, 8, *range(16, 256, 16), *range(256, 512, 32), *range(512, 4096, 128)]
            self._decodes = _up_to(small, self.max_decodes)
            self.samples = _up_to([1, 2, 4, 8, 16, 32, *range(64, 4096, 64)], max_samples)
            mixed = [32, *range(64, 1024, 64), *range(1024, GRAPH_TOKENS, 128)]
            self._mixed = _up_to(mixed, min(GRAPH_TOKENS, token_budget))
            if shares and max_samples >= LEAST_SHARING:
                self._sharing = [size for size in self.samples if size >= LEAST_SHARING]
                self._sharing = [size for size in self._sharing if size <= self.max_decodes]

    def all(self) -> list[Shape]:
        """Largest first, so that the later graphs fit the memory of the earlier."""
        shapes = [Shape(size, size, 0) for size in self._decodes]
        shapes += [Shape(size, size, 0, True) for size in self._sharing]
        shapes += [self._mixed_shape(size, False) for size in self._mixed]
        shapes += [self._mixed_shape(size, True) for size in self._mixed if self._sharing]
        return sorted(shapes, reverse=True)

    def fit(self, tokens: int, decodes: int, prefills: int, shares: bool) -> Shape:
        if shares and not prefills and (size := _next(self._sharing, decodes)):
            return Shape(size, size, 0, True)
        if not prefills and (size := _next(self._decodes, decodes)):
            return Shape(size, size, 0)
        if 0 < prefills <= self._max_prefills and (size := _next(self._mixed, tokens)):
            return self._mixed_shape(size, shares and bool(self._sharing))
        return Shape(tokens, decodes, prefills, shares)

    def fit_samples(self, samples: int) -> int:
        return _next(self.samples, samples) or samples

    def _mixed_shape(self, tokens: int, shares: bool) -> Shape:
        return Shape(tokens, min(tokens, self.max_decodes), self._max_prefills, shares)


def _up_to(sizes: list[int], last: int) -> list[int]:
    return [*(size for size in sizes if size < last), last]


def _next(sizes: list[int], size: int) -> int | None:
    return sizes[bisect_left(sizes, size)] if sizes and size <= sizes[-1] else None
