# nlmixr2 on one core. Usage: Rscript population.R theophylline|warfarin focei|saem DATA.csv
# Prints the seconds of the first fit and of a later one, standard errors included, and the objective.
suppressMessages(library(nlmixr2est))
rxode2::setRxThreads(1)
arguments <- commandArgs(TRUE)
data <- read.csv(arguments[3])

theophylline <- function() {
  ini({
    tka <- log(1.5); tcl <- log(2.7); tv <- log(31.5)
    eta.ka ~ 0.6; eta.cl ~ 0.3; eta.v ~ 0.1
    add.sd <- 0.7
  })
  model({
    ka <- exp(tka + eta.ka); cl <- exp(tcl + eta.cl); v <- exp(tv + eta.v)
    linCmt() ~ add(add.sd)
  })
}

warfarin <- function() {
  ini({
    tktr <- log(1); tka <- log(1); tcl <- log(0.1); tv <- log(10)
    temax <- logit(0.8); tec50 <- log(0.5); tkout <- log(0.05); te0 <- log(100)
    eta.ktr ~ 1; eta.ka ~ 1; eta.cl ~ 2; eta.v ~ 1
    eta.emax ~ 0.5; eta.ec50 ~ 0.5; eta.kout ~ 0.5; eta.e0 ~ 0.5
    prop.err <- 0.1; pkadd.err <- 0.1; pdadd.err <- 10
  })
  model({
    ktr <- exp(tktr + eta.ktr); ka <- exp(tka + eta.ka); cl <- exp(tcl + eta.cl); v <- exp(tv + eta.v)
    emax <- expit(temax + eta.emax); ec50 <- exp(tec50 + eta.ec50)
    kout <- exp(tkout + eta.kout); e0 <- exp(te0 + eta.e0)
    cp <- central / v
    effect(0) <- e0
    d/dt(depot) <- -ktr * depot
    d/dt(gut) <- ktr * depot - ka * gut
    d/dt(central) <- ka * gut - cl * cp
    d/dt(effect) <- kout * (e0 * (1 - emax * cp / (ec50 + cp)) - effect)
    cp ~ prop(prop.err) + add(pkadd.err)
    effect ~ add(pdadd.err) | pca
  })
}

model <- get(arguments[1])
method <- arguments[2]
control <- if (method == "focei") foceiControl else saemControl
timed <- function() {
  began <- proc.time()[["elapsed"]]
  settings <- control(print = 0, calcTables = FALSE, compress = FALSE)
  fit <- suppressWarnings(suppressMessages(nlmixr2(model, data, method, settings)))
  list(seconds = proc.time()[["elapsed"]] - began, fit = fit)
}

first <- timed()
print(first$fit$time)
print(first$fit$parFixedDf)
# A fit to warfarin takes minutes, so it is not repeated: its own clock for the search and the errors is a lower bound.
clocks <- unlist(first$fit$time)
later <- if (arguments[1] == "warfarin") sum(clocks[names(clocks) %in% c("optimize", "covariance", "saem")]) else
  min(timed()$seconds, timed()$seconds)
cat("\nRESULT", first$seconds, later, if (method == "focei") first$fit$objf else NaN, "\n")
