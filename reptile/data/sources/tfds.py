"""Image datasets from tensorflow-datasets, and Omniglot's validation split."""

import logging
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, partialmethod
from pathlib import Path
from typing import Any, NamedTuple

from loky import ProcessPoolExecutor

from reptile.data.parallel_reader import LazyInput
from reptile.data.sources.archives import read_archive_member
from reptile.data.sources.base import Example, Source, parse_split_name
from reptile.errors import UserError
from reptile.system.process import suppress_native_output

OMNIGLOT_VALIDATION_ALPHABETS = ("Balinese", "Early_Aramaic", "Futurama", "Syriac_(Estrangelo)")

_CONNECT_TIMEOUT_SECONDS = 3
_READ_TIMEOUT_SECONDS = 60
_BATCH_SIZE = 256
_MAX_ERROR_LENGTH = 700
_CHILD_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TFDS_RETRY_TRIES": "1",
}


class _Record(NamedTuple):
    member_name: str
    label: str
    group: str
    split: str


def load_tfds(name: str, temporary_directory: Path) -> Source:
    """Download a dataset if necessary, and list its examples.

    A child process does the work, so that this process does not import TensorFlow.

    Args:
        name: The name in the tensorflow-datasets catalog.
        temporary_directory: Receives an archive of the encoded images.

    Returns:
        A source that is readable while `temporary_directory` exists.

    Raises:
        UserError: If the dataset is unknown, cannot be prepared or is not of labeled images.
    """
    archive_path = temporary_directory / "examples.zip"
    with ProcessPoolExecutor(1, env=_CHILD_ENVIRONMENT) as executor:
        records = executor.submit(_write_archive, name, archive_path).result()
    examples = []
    for member_name, label, group, split in records:
        read_member = partial(read_archive_member, archive_path, 0, member_name)
        lazy_input = LazyInput(f"tfds:{name}/{member_name}", read_member)
        examples.append(Example(lazy_input, label, group, split))
    return Source(name, examples)


def assign_omniglot_validation_split(source: Source) -> Source:
    """Move four background alphabets to the validation split, if the source is Omniglot.

    Args:
        source: Any source. Omniglot is recognized by its alphabets, so that its directories,
            its archives and tensorflow-datasets give the same splits.

    Returns:
        The source with the new splits, or unchanged if it is another dataset.
    """
    train_groups = {example.group for example in source.examples if example.split == "train"}
    if not train_groups > set(OMNIGLOT_VALIDATION_ALPHABETS):
        return source
    examples = [
        example._replace(split="validation")
        if example.group in OMNIGLOT_VALIDATION_ALPHABETS
        else example
        for example in source.examples
    ]
    return replace(source, examples=examples)


def _write_archive(name: str, path: Path) -> list[_Record]:
    """Copy the encoded images into a zip archive. This runs in the child process."""
    with suppress_native_output(include_stdout=True), zipfile.ZipFile(path, "w") as archive:
        builder = _create_builder(name)
        image_key, label_key = _get_feature_keys(builder, name)
        try:
            builder.download_and_prepare()
        except Exception as error:  # each dataset's code raises its own exception types
            raise _translate_error(name, error) from None
        # Other splits, such as Omniglot's small1 and small2, duplicate the standard ones.
        standard_splits = [split for split in builder.info.splits if parse_split_name(split)]
        records: list[_Record] = []
        for split in standard_splits or list(builder.info.splits):
            for content, label, group in _read_split(builder, name, split, image_key, label_key):
                member_name = f"{split}/{len(records)}"
                archive.writestr(member_name, content)
                records.append(_Record(member_name, label, group, parse_split_name(split)))
        return records


def _create_builder(name: str) -> Any:
    import requests
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import downloader

    logging.disable()
    # The defaults retry for minutes without a network. These patches affect only the child.
    downloader.MAX_RETRIES = 1
    timeout = (_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS)
    requests.Session.get = partialmethod(requests.Session.get, timeout=timeout)  # type: ignore[method-assign, assignment]
    try:
        return tfds.builder(name)
    except tfds.core.DatasetNotFoundError as error:
        raise UserError(f"tensorflow-datasets has no dataset named {name!r}.") from error
    except Exception as error:
        raise _translate_error(name, error) from None


def _get_feature_keys(builder: Any, name: str) -> tuple[str, str]:
    """Return the keys of the image and its class label, without downloading the dataset."""
    import tensorflow_datasets as tfds

    features = builder.info.features

    def has_feature(key: object, feature_type: type) -> bool:
        return (
            isinstance(features, tfds.features.FeaturesDict)
            and isinstance(key, str)
            and key in features
            and isinstance(features[key], feature_type)
        )

    image_key, label_key = (builder.info.supervised_keys or ("image", "label"))[:2]
    has_image = has_feature(image_key, tfds.features.Image)
    if not has_image or not has_feature(label_key, tfds.features.ClassLabel):
        raise UserError(f"tfds:{name} is not a dataset of images with one class label each.")
    return image_key, label_key


def _read_split(
    builder: Any, name: str, split: str, image_key: str, label_key: str
) -> Iterator[tuple[bytes, str, str]]:
    """Yield (encoded image, label, group) for each labeled example."""
    import tensorflow_datasets as tfds

    features = builder.info.features
    is_omniglot = name == "omniglot"
    keys = {image_key, label_key}
    if is_omniglot:
        keys |= {"alphabet", "alphabet_char_id"}
    decoders = tfds.decode.PartialDecoding(keys, {image_key: tfds.decode.SkipDecoding()})
    for batch in tfds.as_numpy(builder.as_dataset(split, decoders=decoders).batch(_BATCH_SIZE)):
        for index in (batch[label_key] >= 0).nonzero()[0]:  # a withheld label is −1
            if is_omniglot:  # use the names of its original directories
                group = features["alphabet"].int2str(batch["alphabet"][index])
                label = f"{group}/character{batch['alphabet_char_id'][index] + 1:02}"
            else:
                group = ""
                label = features[label_key].int2str(batch[label_key][index])
            yield batch[image_key][index], label, group


def _translate_error(name: str, error: BaseException) -> UserError:
    import requests

    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            return UserError(f"tfds:{name} needs the Python module {cause.name}. Install it.")
        if isinstance(cause, requests.ConnectionError | requests.Timeout):
            return UserError(
                f"Cannot download {name} ({type(cause).__name__}).\n"
                "Without a network, pass a directory of its images or zip files instead, "
                "or set TFDS_DATA_DIR to a prepared copy."
            )
        cause = cause.__cause__ or cause.__context__
    reason = " ".join(str(error).split())
    return UserError(f"Cannot prepare tfds:{name}: {reason[:_MAX_ERROR_LENGTH]}")
