"""The schema. Change it together with a migration; a test compares the two."""

from motionboard.store.tables.accounts import (
    FormReceipt,
    Identity,
    Invitation,
    PendingIdentity,
    RateLimitCounter,
    Token,
    TokenKind,
    User,
)
from motionboard.store.tables.audit import AuditEvent
from motionboard.store.tables.base import MAX_ID, Base, get_utc_now
from motionboard.store.tables.boards import (
    Board,
    ExtraScores,
    Grant,
    Membership,
    RefusedUpload,
    Team,
)
from motionboard.store.tables.deferred_tasks import PendingErasure, PendingNotification
from motionboard.store.tables.files import UnreferencedFile
from motionboard.store.tables.imports import DatasetImport, ImportStatus
from motionboard.store.tables.jobs import (
    IMPORT_QUEUE,
    INFER_QUEUE,
    SCORE_QUEUE,
    TRAIN_QUEUE,
    Job,
    JobKind,
    LogChunk,
    Run,
    Steering,
    WorkerRecord,
)
from motionboard.store.tables.site_settings import SiteSetting
from motionboard.store.tables.submissions import (
    PENDING,
    Evaluation,
    FileRecord,
    Status,
    Submission,
    Visibility,
)

__all__ = [
    "IMPORT_QUEUE",
    "INFER_QUEUE",
    "MAX_ID",
    "PENDING",
    "SCORE_QUEUE",
    "TRAIN_QUEUE",
    "AuditEvent",
    "Base",
    "Board",
    "DatasetImport",
    "Evaluation",
    "ExtraScores",
    "FileRecord",
    "FormReceipt",
    "Grant",
    "Identity",
    "ImportStatus",
    "Invitation",
    "Job",
    "JobKind",
    "LogChunk",
    "Membership",
    "PendingErasure",
    "PendingIdentity",
    "PendingNotification",
    "RateLimitCounter",
    "RefusedUpload",
    "Run",
    "SiteSetting",
    "Status",
    "Steering",
    "Submission",
    "Team",
    "Token",
    "TokenKind",
    "UnreferencedFile",
    "User",
    "Visibility",
    "WorkerRecord",
    "get_utc_now",
]
