import pytest

import reptile
from tests.support.page_images import draw_symbol


@pytest.fixture(scope="package")
def symbol_classifier():
    return reptile.Classifier().fit([draw_symbol(label) for label in range(20)], range(20))
