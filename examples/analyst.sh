#!/bin/sh
# Loads an export, and prints one customer's orders for a spreadsheet. Nothing is added twice.
#
#     sh examples/analyst.sh
set -eu

tidelog start
trap 'tidelog stop' EXIT

tidelog publish orders --file "$(dirname "$0")/orders.csv" --subject-field customer --time-field placed \
    --timezone UTC
tidelog read orders --subject alice --format csv
