// Formats numbers and times. An unknown value is a dash, never a zero.

export const UNKNOWN = "–";

const decimalFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const percentFormat = new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 1 });
const dollarFormat = new Intl.NumberFormat("en", { style: "currency", currency: "USD" });
const subCentFormat = new Intl.NumberFormat("en", { style: "currency", currency: "USD", maximumSignificantDigits: 2 });

export const formatNumber = (value) => (value == null ? UNKNOWN : decimalFormat.format(value));
export const formatCompact = (value) => (value == null ? UNKNOWN : compactFormat.format(value));
export const formatPercent = (value) => (Number.isFinite(value) ? percentFormat.format(value) : UNKNOWN);
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatDuration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);
export const shortenId = (id) => id.slice(0, id.startsWith("led-") ? 16 : 12);

/** An amount below one cent keeps two significant digits, so that it does not appear to be free. */
export function formatDollars(usd) {
  if (usd == null) return UNKNOWN;
  return (usd && Math.abs(usd) < 0.01 ? subCentFormat : dollarFormat).format(usd);
}

/** Local time, with the date unless it is today. */
export function formatTimestamp(iso) {
  const date = new Date(iso);
  const padTwoDigits = (value) => String(value).padStart(2, "0");
  const clock = [date.getHours(), date.getMinutes(), date.getSeconds()].map(padTwoDigits).join(":");
  const day = `${date.getFullYear()}-${padTwoDigits(date.getMonth() + 1)}-${padTwoDigits(date.getDate())}`;
  return date.toDateString() === new Date().toDateString() ? clock : `${day} ${clock}`;
}
