import logging
from concurrent.futures import ThreadPoolExecutor

from reptile.system.log import suppress_messages

logger = logging.getLogger("reptile.test")


def test_logger_escapes_control_characters(capsys):
    logger.info("Skipped %s.", "a\x1b[2Jb\n")
    assert capsys.readouterr().err == "Skipped a\\x1b[2Jb\\n.\n"


def test_suppress_messages_stays_enabled_in_nested_block(capsys):
    with suppress_messages(), suppress_messages(enabled=False):
        logger.info("hidden")
    assert capsys.readouterr().err == ""


def test_suppress_messages_does_not_affect_other_threads(capsys):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()  # starts the thread outside the block
        with suppress_messages():
            executor.submit(logger.info, "shown").result()
    assert capsys.readouterr().err == "shown\n"
