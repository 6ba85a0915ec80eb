import pytest

from histostore.query import formats


@pytest.mark.parametrize(
    ("format_", "value", "text"),
    [
        (formats.duration, 0, "0 s"),
        (formats.duration, 0.0001234, "123 µs"),
        (formats.duration, 0.9999, "1 s"),
        (formats.duration, 1.2, "1.2 s"),
        (formats.duration, 90, "1.5 min"),
        (formats.duration, 36e6, "10,000 h"),
        (formats.percentile, formats.CoarseEstimate(0.01), "< 20 ms"),
        (formats.percentile, 0.0002, "200 µs"),
        (formats.duration, 59.96, "60 s"),
        (formats.duration, 59.99, "1 min"),
        (formats.share, 0.9996, "99.96%"),
        (formats.share, 0.999999, "> 99.99%"),
        (formats.percentile, 0.020, "20 ms"),
        (formats.size, 0, "0 B"),
        (formats.size, -1_234_567, "-1.23 MB"),
        (formats.share, 0.0123, "1.23%"),
        (formats.share, 16, "1,600%"),
        (formats.share, 1e-7, "< 0.01%"),
        (formats.share, 0, "0%"),
    ],
)
def test_figures_read_in_their_natural_unit(format_, value, text):
    assert format_(value) == text
    assert format_(None) == "Not enough data"


def test_each_bucket_has_its_own_label():
    labels = formats.BUCKET_LABELS

    assert len(set(labels)) == 26
    assert (labels[0], labels[14], labels[-1]) == ("< 20 ms", "< 5.75 s", "≥ 335 s")
