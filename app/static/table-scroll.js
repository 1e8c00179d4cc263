// Restores the scroll position after a heading of a score table loads the page in another order.

const STORAGE_KEY = "table-scroll";
const region = document.querySelector(".table-scroll:has(thead a)");

region?.querySelector("thead").addEventListener("click", ({ target }) => {
  const url = target.closest("a")?.href;
  const position = { url, left: region.scrollLeft, top: region.getBoundingClientRect().top };
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(position));
});

const position = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
sessionStorage.removeItem(STORAGE_KEY);
if (region && position?.url === location.href) {
  region.scrollLeft = position.left;
  scrollBy(0, region.getBoundingClientRect().top - position.top);
}
