"""Runs on a host: asks ADDRESS so many times a second until SIGTERM, and writes to FILE when each answer came.

Each request has a new connection and one try, and none waits for the one before.
"""

import json
import signal
import sys
import threading
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

TIMEOUT = 3


def main(address, per_second, file):
    answers, stopped = defaultdict(list), threading.Event()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())

    def ask():
        try:
            with opener.open(f"http://{address}/", timeout=TIMEOUT) as response:
                answer = response.read().decode().strip()
        except Exception as error:
            answer = repr(error)
        answers[answer].append(time.strftime("%T"))

    due, threads = time.monotonic(), []
    while not stopped.wait(max(due - time.monotonic(), 0)):
        threads.append(threading.Thread(target=ask))
        threads[-1].start()
        due += 1 / float(per_second)
    for thread in threads:
        thread.join()
    Path(file).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
