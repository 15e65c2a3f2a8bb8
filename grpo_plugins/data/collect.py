"""Asks a model about each question until it has enough accepted rephrasings, or no attempts left."""

import zlib
from collections import Counter, deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from grpo_plugins.data.backends import Backend, Request
from grpo_plugins.data.journal import Journal
from grpo_plugins.data.questions import Question
from grpo_plugins.data.records import Tally
from grpo_plugins.data.screening import Rejection, screen
from grpo_plugins.data.settings import RephraseSettings
from grpo_plugins.data.wording import request_messages, unwrap
from grpo_plugins.endpoints import Reply, RequestRefused
from grpo_plugins.errors import GrpoError

# This many refusals before any reply point at the settings, not at the questions.
_REFUSALS_OF_EVERYTHING = 20
_ALWAYS_ALLOWED = 2
"""The number of unanswered questions that even the smallest file may have."""


class Collection:
    """The replies to all the questions of a file.

    Questions are known by their position. Each has one request out at most, so its replies stay in order.
    """

    def __init__(self, questions: list[Question], settings: RephraseSettings, journal: Journal) -> None:
        self._questions = questions
        self._settings = settings
        self._journal = journal
        self._attempts = [0] * len(questions)
        self._blanks = [0] * len(questions)
        self._only_blanks = 0
        self.accepted: list[list[str]] = [[] for _ in questions]
        self.rejected: Counter[Rejection] = Counter()
        self.refused = Tally("Questions that the endpoint refused (asked again on the next run)")
        for position, replies in journal.replies.items():
            for reply in replies:
                if not self._finished(position):
                    self._take(position, reply)
        self.resumed = self.replies

    @property
    def replies(self) -> int:
        return sum(self._attempts)

    def run(self, backend: Backend) -> None:
        self._check_unanswered()
        total = len(self._questions)
        waiting = deque(position for position in range(total) if not self._finished(position))
        running: dict[Future[list[Reply]], list[int]] = {}
        console = Console(stderr=True)
        bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True)
        # Leaving the pool waits for the requests in flight, so an error or Ctrl-C still saves their replies.
        with bar, ThreadPoolExecutor(backend.workers) as pool:
            task = bar.add_task("Rephrasing", total=total)
            logged_percent = 0
            while waiting or running:
                while waiting and len(running) < backend.workers:
                    batch = [waiting.popleft() for _ in range(min(backend.batch_size, len(waiting)))]
                    running[pool.submit(self._ask, backend, batch)] = batch
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    waiting.extendleft(reversed(self._settle(running.pop(future), future)))
                done = total - len(waiting) - sum(map(len, running.values()))
                bar.update(task, completed=done)
                # A job's log file shows no bar.
                if not console.is_terminal and (percent := 100 * done // total) >= logged_percent + 5:
                    logged_percent = percent
                    console.print(f"Rephrased {done:,} of {total:,} questions")

    def _ask(self, backend: Backend, batch: list[int]) -> list[Reply]:
        replies = backend.complete([self._request(position) for position in batch])
        self._journal.append(zip(batch, replies, strict=True))
        return replies

    def _request(self, position: int) -> Request:
        question, attempt = self._questions[position].text, self._attempts[position]
        seed = zlib.crc32(f"{self._settings.seed} {attempt} {question}".encode()) >> 1
        return Request(request_messages(question, attempt), seed)

    def _settle(self, batch: list[int], future: Future[list[Reply]]) -> list[int]:
        """Take a batch's replies, and return its questions that need another."""
        try:
            replies = future.result()
        except RequestRefused as error:
            for position in batch:
                self.refused.add(f"{self._questions[position].text!r:.40}: {error}")
            if self.refused.count == _REFUSALS_OF_EVERYTHING and not self.replies:
                raise GrpoError(f"The endpoint refuses every request: {error}") from None
            self._check_unanswered()
            return []
        for position, reply in zip(batch, replies, strict=True):
            self._take(position, reply)
        self._check_unanswered()
        return [position for position in batch if not self._finished(position)]

    def _take(self, position: int, reply: Reply) -> None:
        self._attempts[position] += 1
        wording = unwrap(reply.text, self._questions[position].text)
        if rejection := screen(wording, self._questions[position], self.accepted[position], cut_off=reply.cut_off):
            self.rejected[rejection] += 1
        else:
            self.accepted[position].append(wording)
        self._blanks[position] += rejection in (Rejection.cut_off, Rejection.empty)
        if self._blanks[position] == self._settings.max_attempts:
            self._only_blanks += 1

    def _check_unanswered(self) -> None:
        """Stop if too many questions have no answer.

        A few such questions are the data's fault. Many mean that the server or a setting has gone wrong.
        """
        unanswered, total = self.refused.count + self._only_blanks, len(self._questions)
        if unanswered <= max(self._settings.max_unanswered * total, _ALWAYS_ALLOWED):
            return
        lines = [f"The endpoint or model has left {unanswered:,} of {total:,} questions unanswered so far."]
        lines += self.refused.lines()
        if self._only_blanks:
            lines.append(
                f"Questions whose every reply was cut off or empty: {self._only_blanks:,}. Raise --attempts, or for a "
                "model that reasons first, raise --max-tokens and choose another --out."
            )
        lines.append("The replies are saved. Run the command again, or allow a larger share with --max-unanswered.")
        raise GrpoError("\n".join(lines))

    def _finished(self, position: int) -> bool:
        settings = self._settings
        return len(self.accepted[position]) >= settings.n or self._attempts[position] >= settings.max_attempts
