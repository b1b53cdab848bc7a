// Formats the results with the columns of `mixserve predict --out` (see app/cli/output_formats.py and
// app/escaping.py), followed by the model name and any zero-shot classes.

// Prevents CSV formula injection: a spreadsheet evaluates a cell that starts with one of these characters.
const escapeFormula = (cell) => (/^ *[=+\-@\t\r\n]/.test(cell) ? `'${cell}` : cell);
const escapePath = (path) => escapeFormula(path.replace(/^'/, "./'").replace(/\\(?=x[0-9a-f]{2})/g, "\\x5c"));
const quoteCell = (cell) => (/[",\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);

// Matches Python's repr of a float.
function formatFloat(value) {
  if (value && Math.abs(value) < 1e-4) return value.toExponential().replace(/e-(\d)$/, "e-0$1");
  return Number.isInteger(value) ? value.toFixed(1) : value;
}

export function formatCsv(requests, getRequestModel) {
  const hasOodThreshold = requests.some((request) => getRequestModel(request)?.familiarity_threshold != null);
  const hasConfidenceThreshold = requests.some((request) => getRequestModel(request)?.min_probability != null);
  const hasClasses = requests.some((request) => getRequestModel(request)?.takes_classes);
  const getOptionalCells = (isInDistribution, similarity, isAccepted) => [
    ...(hasOodThreshold ? [isInDistribution, similarity] : []),
    ...(hasConfidenceThreshold ? [isAccepted] : []),
  ];
  const optionalColumns = getOptionalCells("familiar", "familiarity", "accepted");
  const header = ["path", "rank", "label", "index", "probability", ...optionalColumns, "model_version", "error", "model"];
  if (hasClasses) header.push("classes");
  const rows = requests.flatMap((request) => {
    const { path, result, error, modelName, classes } = request;
    const model = getRequestModel(request);
    const sourceCells = [escapeFormula(modelName ?? "")];
    if (hasClasses) sourceCells.push(model?.takes_classes ? escapeFormula(classes.join(", ")) : "");
    if (!result) {
      const errorCell = escapeFormula(error ?? "Not classified yet.");
      return [[escapePath(path), "", "", "", "", ...getOptionalCells(), model?.version, errorCell, ...sourceCells]];
    }
    const similarity = result.familiar === undefined ? "" : formatFloat(result.familiarity);
    const trailingCells = [...getOptionalCells(result.familiar, similarity, result.accepted), model?.version, "", ...sourceCells];
    return result.predictions.map(({ label, index, probability }, rank) =>
      [escapePath(path), rank + 1, escapeFormula(label), index, formatFloat(probability), ...trailingCells],
    );
  });
  const lines = [header, ...rows].map((row) => `${row.map((cell) => quoteCell(String(cell ?? ""))).join()}\r\n`);
  // Excel decodes a CSV file as UTF-8 only if it starts with a byte order mark.
  return `\ufeff${lines.join("")}`;
}
