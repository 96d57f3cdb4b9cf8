"""Install a finished run as a built-in model: `python -m pipeline.ship RUN`."""

import sys
from typing import Any

from reptile.data.preprocessors import create_preprocessor
from reptile.modeling.builtin_models import CORRECTION_PATH, HANDWRITING_PATH, compress_correction
from reptile.modeling.model import Model
from reptile.system.files import write_file
from reptile.system.hdf5 import serialize_hdf5


def install_builtin_model(model: Model) -> None:
    """Overwrite `photographs` if `model` uses the pretrained encoder, else `handwriting`."""
    if create_preprocessor(model.preprocessing).is_pretrained:
        arrays: dict[str, Any] = {"marks": model.fingerprints}
        arrays |= compress_correction(model.parameters.weights)
        write_file(CORRECTION_PATH, serialize_hdf5("correction", model.describe(), arrays))
    else:
        # Adam's moments are half of the file, and a prototype head predicts without them.
        parameters = model.parameters._replace(moments=model.parameters.moments[:0])
        model.with_parameters(parameters).save(HANDWRITING_PATH)


if __name__ == "__main__":
    install_builtin_model(Model.load(sys.argv[1]))
