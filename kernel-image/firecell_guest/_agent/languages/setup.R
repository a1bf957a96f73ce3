# Runs in each new R kernel, and leaves nothing in the user's environment.
local({
  preview_rows <- 100
  last_rows <- 5
  preview_columns <- 100
  # One more than is shown, so that a cut can be told.
  cell_chars <- 1001
  max_categories <- 1000
  table_mime <- "application/vnd.firecell.table+json"

  exact <- function(numbers) ifelse(is.na(numbers), NA_character_, sprintf("%.17g", as.double(numbers)))

  as_json <- function(value) {
    if (is.null(value)) return(NA_character_)
    tryCatch(
      as.character(jsonlite::toJSON(value, digits = NA, na = "null", null = "null")),
      error = function(e) paste(format(value), collapse = " ")
    )
  }

  # Every value goes as text, from which the agent makes the same JSON as for Python's tables.
  describe <- function(name, values) {
    column <- function(type, text, ...) {
      text <- iconv(enc2utf8(as.character(text)), "UTF-8", "UTF-8", sub = "byte")
      list(name = name, type = type, values = I(substr(unname(text), 1, cell_chars)), ...)
    }
    if (is.factor(values)) {
      known <- if (nlevels(values) <= max_categories) list(categories = I(levels(values)))
      c(column("category", values, ordered = is.ordered(values)), known)
    } else if (inherits(values, "Date")) {
      column("date", exact(unclass(values)))
    } else if (inherits(values, "POSIXt")) {
      zone <- c(attr(values, "tzone")[1], Sys.getenv("TZ"), "UTC")
      column("datetime", exact(unclass(as.POSIXct(values))), timezone = zone[nzchar(zone)][1])
    } else if (inherits(values, "difftime")) {
      column("duration", exact(as.double(values, units = "secs")))
    } else if (inherits(values, "integer64")) {
      column("integer", values)
    } else if (is.list(values)) {
      column("list", vapply(values, as_json, ""))
    } else if (is.logical(values)) {
      column("boolean", as.vector(values))
    } else if (is.integer(values)) {
      column("integer", as.vector(unclass(values)))
    } else if (is.double(values)) {
      column("float", exact(unclass(values)))
    } else {
      column(if (is.character(values)) "string" else "object", values)
    }
  }

  # A column can be a matrix or a data frame, as those of `aggregate` are.
  flattened <- function(name, values) {
    if (length(dim(values)) != 2) return(list(list(name = name, values = values)))
    inner <- if (is.null(colnames(values))) seq_len(ncol(values)) else colnames(values)
    part <- function(place) if (is.data.frame(values)) values[[place]] else values[, place]
    do.call(c, lapply(seq_along(inner), function(place) flattened(paste(name, inner[place], sep = "."), part(place))))
  }

  as_table <- function(frame, ...) {
    if (!is.data.frame(frame)) return(NULL)
    count <- nrow(frame)
    shown <- union(seq_len(min(count, preview_rows)), count - rev(seq_len(min(count, last_rows))) + 1L)
    labels <- replace(c(names(frame), character(length(frame)))[seq_along(frame)], is.na(names(frame)), "NA")
    columns <- do.call(c, lapply(seq_along(frame), function(place) flattened(labels[place], .subset2(frame, place))))
    # Row numbers, even those that a filter or a sort has left, say nothing about the data.
    row_names <- attr(frame, "row.names")
    index <- if (is.character(row_names)) list(list(name = "index", values = row_names))
    described <- lapply(c(index, head(columns, preview_columns)), function(one) describe(one$name, one$values[shown]))
    table <- list(
      columns = described, shown_rows = length(shown), total_rows = nrow(frame),
      total_columns = length(index) + length(columns), index_columns = length(index)
    )
    as.character(jsonlite::toJSON(table, auto_unbox = TRUE, na = "null", digits = NA))
  }

  # With HTML of its own, `1 + 1` would not come back as text.
  unless_plain <- function(represent) {
    force(represent)
    function(value, ...) if (is.data.frame(value) || !(is.atomic(value) || is.function(value) || is.vector(value))) represent(value, ...)
  }

  repr <- asNamespace("repr")
  representers <- repr$mime2repr
  representers[[table_mime]] <- function(value, ...) tryCatch(as_table(value), error = function(e) NULL)
  representers[["text/html"]] <- unless_plain(representers[["text/html"]])
  unlockBinding("mime2repr", repr)
  repr$mime2repr <- representers
  lockBinding("mime2repr", repr)
  options(
    jupyter.display_mimetypes = c(setdiff(getOption("jupyter.display_mimetypes"), c("text/markdown", "text/latex")), table_mime),
    jupyter.plot_mimetypes = c("text/plain", "image/png")
  )

  # The kernel's device is transparent, and black on that is black on black to many a reader. Files keep their own.
  setHook("before.plot.new", function() {
    if (graphics::par("bg") == "transparent" && is.null(attr(.Device, "filepath"))) graphics::par(bg = "white")
  })

  before <- character()
  set_variables <- function(variables) {
    Sys.unsetenv(names(variables)[is.na(variables)])
    if (!all(is.na(variables))) do.call(Sys.setenv, as.list(variables[!is.na(variables)]))
  }
  helpers <- list(
    decode = function(hex) {
      starts <- seq(1, nchar(hex), by = 2)
      text <- rawToChar(as.raw(strtoi(substring(hex, starts, starts + 1), 16L)))
      Encoding(text) <- "UTF-8"
      unlist(jsonlite::parse_json(text))
    },
    set_variables = set_variables,
    lend_variables = function(variables) {
      before <<- Sys.getenv(names(variables), unset = NA, names = TRUE)
      set_variables(variables)
    },
    take_back_variables = function() set_variables(before)
  )
  # IRkernel's own only asks the front end to close, and goes on with the cell.
  quit <- function(save = "no", status = 0, runLast = TRUE) .Internal(quit("no", status, runLast))
  attach(list(.firecell = helpers, quit = quit, q = quit), name = "firecell", warn.conflicts = FALSE)
}, envir = new.env(parent = as.environment("package:utils")))
