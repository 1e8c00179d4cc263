"""Admin pages that archive or delete a benchmark."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from motionboard.app.dependencies import Admin, CurrentSite, FormCheckbox, FormText, NamedBenchmark
from motionboard.app.pages.forms import require_confirmation
from motionboard.app.templating import render_page
from motionboard.store.boards.service import get_board
from motionboard.store.challenges.profile import ProfileChanges, update_profile
from motionboard.store.maintenance import benchmark_deletion

router = APIRouter(prefix="/admin/benchmarks/{name}")


@router.post("/archive")
def set_archived(
    request: Request, site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, on: FormCheckbox
) -> Response:
    if on:
        consequence = (
            "It will accept no entries, and lose its card on the home page. Its links keep working."
        )
        require_confirmation(request, f"Archive {benchmark.name}?", consequence, button="Archive")
    update_profile(site, benchmark, ProfileChanges.model_validate({"archived": on}), actor=admin)
    return RedirectResponse(f"/admin/benchmarks/{benchmark.name}?saved=true", 303)


@router.get("/delete")
def show_deletion_form(
    request: Request, site: CurrentSite, _: Admin, benchmark: NamedBenchmark
) -> Response:
    summary = benchmark_deletion.summarize_deletion(site, get_board(site, benchmark))
    return render_page(request, "admin/delete_benchmark.html", benchmark=benchmark, summary=summary)


@router.post("/delete")
def delete_benchmark(
    site: CurrentSite, admin: Admin, benchmark: NamedBenchmark, confirm: FormText = ""
) -> Response:
    benchmark_deletion.delete_benchmark(site, benchmark, confirm, actor=admin)
    return RedirectResponse("/admin?deleted=true", 303)
