from typing import ClassVar, final

@final
class Activity:
    ALONE: ClassVar[Activity]
    PROMPTING: ClassVar[Activity]
    SAVING: ClassVar[Activity]
    ON_DEVICE: ClassVar[Activity]

@final
class Row:
    def __new__(cls) -> Row: ...
    @staticmethod
    def open(fd: int, rank: int) -> Row: ...
    def show_step(self, finished: int) -> None: ...
    def begin(self, activity: Activity) -> None: ...
    def end(self, activity: Activity) -> None: ...
