# The R peers, on one core. Usage: Rscript peers.R JOB FOLDER [ARGUMENTS]
# Inputs are files in FOLDER. Each result goes to FOLDER/out-NAME.bin: the seconds taken, then the values.
suppressMessages(library(rxode2))
setRxThreads(1)
arguments <- commandArgs(TRUE)
folder <- arguments[2]
input <- function(name) read.csv(file.path(folder, name))

report <- function(name, run, repeats = 3) {
  values <- run()
  seconds <- min(replicate(repeats, system.time(run())[["elapsed"]]))
  writeBin(c(seconds, as.numeric(values)), file.path(folder, paste0("out-", name, ".bin")))
}

solve_all <- function(model, parameters, events, method) {
  rxSolve(model, parameters, events, method = method, hmax = 0, rtol = 1e-6, atol = 1e-8, cores = 1,
          returnType = "matrix", addDosing = FALSE, addCov = FALSE, maxsteps = 1e6)
}

simulate <- function(output, kind) {
  parameters <- input("parameters.csv")
  events <- input("table.csv")
  # Subjects on one schedule share one event table, which rxode2 solves faster.
  if (length(unique(table(events$ID))) == 1) events <- events[events$ID == 1, -1] else parameters$ID <- seq_len(nrow(parameters))
  odes <- rxode2(paste(readLines(file.path(folder, "model.txt")), collapse = "\n"))
  candidates <- list(liblsoda = list(odes, "liblsoda"))
  if (kind != "stiff") candidates$dop853 <- list(odes, "dop853")
  if (kind == "linear") candidates$linCmt <- list(rxode2("cp = linCmt(ka, CL, V, Q, Vp)"), "liblsoda")
  for (name in names(candidates)) {
    model <- candidates[[name]][[1]]
    translated <- etTrans(events, model)  # reading the table is not timed, here as for jaxpkpd
    report(paste("rxode2", name), function() solve_all(model, parameters, translated, candidates[[name]][[2]])[, output])
  }
}

typical <- log(c(ka = 1, CL = 0.135, V = 8, R0 = 100, kout = 0.05, IC50 = 1))

# Levenberg-Marquardt for all subjects at once. The derivatives by the log parameters come from differences, or from
# sensitivity equations that are written out for this one model, with everything that cancels left out.
fit_with_rxode2 <- function(derived) {
  model <- if (!derived) rxode2(paste(readLines(file.path(folder, "model.txt")), collapse = "\n")) else rxode2("
    cp = central / V; k = CL / V; free = IC50 / (IC50 + cp); slope = -kout * R0 * free / (IC50 + cp)
    d/dt(depot) = -ka * depot
    d/dt(central) = ka * depot - k * central
    d/dt(R) = kout * (R0 * free - R)
    d/dt(a1) = -ka * (a1 + depot)
    d/dt(c1) = ka * (a1 + depot) - k * c1
    d/dt(c2) = -k * (c2 + central)
    d/dt(r1) = slope * c1 / V - kout * r1
    d/dt(r2) = slope * c2 / V - kout * r2
    d/dt(r3) = -slope * (c2 / V + cp) - kout * r3
    d/dt(r5) = kout * (R0 * free - R - r5)
    d/dt(r6) = -slope * cp - kout * r6
    R(0) = R0")
  data <- input("table.csv")
  events <- etTrans(data[data$ID == 1 & data$DVID == 1, c("TIME", "AMT", "EVID")], model)
  samples <- data[data$EVID == 0, ]
  n <- max(data$ID)
  log_cp <- matrix(log(samples$DV[samples$DVID == 1]), ncol = n)
  response <- matrix(samples$DV[samples$DVID == 2], ncol = n)
  normal_equations <- function(theta, who) {
    solved <- function(theta) {
      parameters <- exp(theta[rep_len(seq_along(who), max(2, length(who))), , drop = FALSE])
      s <- solve_all(model, parameters, events, "dop853")[seq_len(nrow(response) * length(who)), ]
      function(name) matrix(s[, name], nrow(response))
    }
    scaled <- function(column) rbind((log(column("cp")) - log_cp[, who]) / 0.1, (column("R") - response[, who]) / 3)
    column <- solved(theta)
    residual <- scaled(column)
    slopes <- if (derived) {
      relative <- function(name) column(name) / column("central")
      none <- 0 * column("R")
      Map(function(a, b) rbind(a / 0.1, b / 3),
          list(relative("c1"), relative("c2"), -relative("c2") - 1, none, none, none),
          lapply(c("r1", "r2", "r3", "R", "r5", "r6"), column))
    } else {
      lapply(1:6, function(j) (scaled(solved(sweep(theta, 2, 1e-5 * (1:6 == j), "+"))) - residual) / 1e-5)
    }
    prior <- sweep(theta, 2, typical)
    pairs <- expand.grid(i = 1:6, j = 1:6)
    cbind((colSums(residual^2) + rowSums(prior^2)) / 2,
          matrix(sapply(slopes, function(d) colSums(d * residual)), ncol = 6) + prior,
          matrix(mapply(function(i, j) colSums(slopes[[i]] * slopes[[j]]) + (i == j), pairs$i, pairs$j), ncol = 36))
  }
  report(if (derived) "rxode2 LM, derived sensitivities" else "rxode2 LM, differences", function() {
    theta <- trial <- matrix(typical, n, 6, byrow = TRUE, dimnames = list(NULL, names(typical)))
    best <- cbind(rep(Inf, n), matrix(0, n, 42))
    damping <- rep(0.1, n)
    who <- seq_len(n)
    for (iteration in 1:50) {
      found <- normal_equations(trial[who, , drop = FALSE], who)
      better <- which(found[, 1] < best[who, 1])
      best[who[better], ] <- found[better, ]
      theta[who[better], ] <- trial[who[better], ]
      damping[who] <- ifelse(seq_along(who) %in% better, damping[who] / 10, damping[who] * 10 + 1e-3)
      step <- t(vapply(who, function(i) solve(matrix(best[i, 8:43], 6) * (1 + diag(damping[i], 6)), best[i, 2:7]), numeric(6)))
      trial[who, ] <- theta[who, ] - step
      who <- who[rowSums(step * best[who, 2:7, drop = FALSE]) > 1e-6]
      if (!length(who)) break
    }
    t(theta)
  }, repeats = 2)
}

fit_with_nlmixr2 <- function() {
  suppressMessages(library(nlmixr2est))
  model <- function() {
    ini({
      lka <- log(1); lcl <- log(0.135); lv <- log(8); lr0 <- log(100); lkout <- log(0.05); lic50 <- log(1)
      e1 ~ 1; e2 ~ 1; e3 ~ 1; e4 ~ 1; e5 ~ 1; e6 ~ 1
      sd.cp <- 0.1; sd.r <- 3
    })
    model({
      ka <- exp(lka + e1); cl <- exp(lcl + e2); v <- exp(lv + e3)
      r0 <- exp(lr0 + e4); kout <- exp(lkout + e5); ic50 <- exp(lic50 + e6)
      cp <- central / v
      d/dt(depot) <- -ka * depot
      d/dt(central) <- ka * depot - cl * cp
      d/dt(resp) <- kout * (r0 * (1 - cp / (ic50 + cp)) - resp)
      resp(0) <- r0
      pd <- resp
      cp ~ lnorm(sd.cp)
      pd ~ add(sd.r)
    })
  }
  data <- input("table.csv")
  data <- data[data$ID <= 1024, ]
  parsed <- suppressMessages(nlmixr2(model))
  control <- posthocControl(calcTables = FALSE, compress = FALSE, covMethod = "", print = 0, interaction = TRUE,
                            rxControl = rxControl(method = "dop853", hmax = 0, rtol = 1e-6, atol = 1e-8, cores = 1))
  report("nlmixr2 posthoc", function() {
    fit <- suppressWarnings(suppressMessages(nlmixr2(parsed, data, est = "posthoc", control = control)))
    t(as.matrix(fit$eta[, -1])) + typical
  }, repeats = 1)
}

invisible(switch(arguments[1], simulate = simulate(arguments[3], arguments[4]), fit = lapply(c(FALSE, TRUE), fit_with_rxode2), nlmixr2 = fit_with_nlmixr2()))
