# The R peers of dose-response, on one core. Usage: Rscript dose_response.R JOB FOLDER
# The input is FOLDER/table.csv. The result goes to FOLDER/out-NAME.bin: the seconds taken, then a value for each curve.
arguments <- commandArgs(TRUE)
table <- read.csv(file.path(arguments[2], "table.csv"))
curves <- split(table, table$curve)

report <- function(name, inputs, fit, repeats) {
  run <- function() vapply(inputs, fit, 0)
  values <- run()
  seconds <- min(replicate(repeats, system.time(run())[["elapsed"]]))
  writeBin(c(seconds, unname(values)), file.path(arguments[2], paste0("out-", name, ".bin")))
}

if (arguments[1] == "quantal") {
  # The matrices and the family are made beforehand, and no standard error is taken.
  inputs <- lapply(curves, function(it) list(x = cbind(1, log10(it$dose)), y = it$y / it$n, n = it$n))
  family <- binomial()
  report("glm.fit", inputs, function(it) suppressWarnings(glm.fit(it$x, it$y, it$n, family = family))$coefficients[2], 3)
} else {
  suppressMessages(library(drc))
  model <- LL.4()
  squares <- function(it) tryCatch(sum(residuals(drm(y ~ dose, data = it, fct = model))^2), error = function(e) NaN)
  report("drc", curves, squares, 1)
}
