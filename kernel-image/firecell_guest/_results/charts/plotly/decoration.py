"""The attributes of a Plotly figure that need not be read. Any other that a reader leaves alone is named as unread."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These, and all that is inside them, show only under the pointer, serve the program, or set the style and the view.
IGNORED = _names("""
    activeselection activeshape aspectratio autorangeoptions autotickangles camera center clicktoshow colorscale
    colorscales colorway computed connector domainpad font funnelareacolorway grouptitlefont hovercolor hoverinfo
    hoverlabel hovertemplate hovertemplatefallback iciclecolorway insiderange insidetextfont labelfont lataxis
    lighting lightposition lonaxis margin minor modebar modebardisable newselection newshape opacityscale
    outsidetextfont pad pathbar piecolorway projection rangebreaks rangefont rangeselector rangeslider selected stream
    sunburstcolorway tickfont tickformatstops tiling transition treemapcolorway unifiedhovertitle uniformtext
    unselected
""")

# Arrays of these place or arrange things, or are shown only if a reader finds a template that names them.
ARRANGEMENTS = _names("""
    align bounds categoryarray columnwidth customdata hovertext ids legendrank locations meta offset range sector
    standoff textposition ticklabelindex tickvals
""")

# One value of these sets how all of something looks, or how it is placed. An array of them may show data.
STYLES = _names("""
    alignmentgroup allowoverlap alphahull anchor angle angleref arrangement arrowcolor arrowhead arrowlen arrowref
    arrowside arrowsize arrowwidth aspectmode autobinx autobiny autocolorscale automargin autorange autoshift autosize
    autotypenumbers backgroundcolor backoff barcornerradius bargap bargroupgap barmode baseratio bearing below bgcolor
    bordercolor borderpad borderwidth boxgap boxgroupgap boxmode bundlecolors captureevents categoryorder cauto
    clickanywhere clickmode cliponaxis cmax cmid cmin coastlinecolor coastlinewidth color coloring column connectgaps
    constrain constraintext constraintoward copy_ystyle copy_zstyle cornerradius countrycolor countrywidth dash
    datarevision delaunayaxis depthfade direction dividercolor dividerwidth dragmode dtick east editable editrevision
    end entrywidth entrywidthmode exponentformat extendfunnelareacolors extendiciclecolors extendpiecolors
    extendsunburstcolors extendtreemapcolors family featureidkey fgcolor fgopacity fill fillcolor fillmode fillrule
    fitbounds fixedrange flatshading framecolor framewidth funnelgap funnelgroupgap funnelmode gridcolor griddash
    gridshape gridwidth groupclick groupdoubleclick height hidesources hidesurface highlight highlightcolor
    highlightwidth hole hoveranywhere hoverdistance hoverformat hovermode hoveron hoverongaps hoversort hoversubplots
    indentation insidetextanchor insidetextorientation itemclick itemdoubleclick itemheight itemsizing itemwidth
    jitter labelangle labelformat labelside lakecolor landcolor layer legend legendgroup legendrank legendwidth len
    lengthfactor lengthmode lenmode level linecolor lineposition linewidth locationmode matches maxallowed maxdepth
    maxdisplayed maxheight min minallowed minexponent minorloglabels minreducedheight minreducedwidth mirror
    multiselect name ncontours north notchwidth nticks oceancolor offsetgroup opacity orientation outliercolor
    outlierwidth outlinecolor outlinewidth overlaying padding paper_bgcolor pattern period pitch plot_bgcolor pointpos
    position pull rangemode resolution reversescale rivercolor riverwidth rotation row scaleanchor scalegroup
    scaleratio scattergap scattermode scope selectdirection selectionrevision separatethousands separators shadow
    shape shift show showaxeslabels showbackground showcoastlines showcountries showdividers showexponent showframe
    showgrid showlabels showlakes showland showlegend showline showlines showocean showrivers showspikes showsubunits
    showticklabels showtickprefix showticksuffix side simplify size sizemin sizemode sizeref smoothing solidity sort
    sortpaths south spikecolor spikedash spikedistance spikemode spikesides spikesnap spikethickness start
    startarrowhead startarrowsize startstandoff style subunitcolor subunitwidth symbol templateitemname textangle
    textcase textrank texttemplatefallback thetaunit thickness thicknessmode tick0 tickangle tickcolor tickformat
    ticklabelmode ticklabeloverflow ticklabelposition ticklabelshift ticklabelstandoff ticklabelstep ticklen tickmode
    ticks tickson tickwidth titleclick titledoubleclick tracegroupgap traceorder traceref tracerefminus type
    uhoverformat uid uirevision usecolormap valign valueformat valuehoverformat variant vhoverformat violingap
    violingroupgap violinmode visible waterfallgap waterfallgroupgap waterfallmode weight west whiskerwidth
    whoverformat width x xanchor xclick xgap xhoverformat xpad xperiod xperiod0 xperiodalignment xref xshift y yanchor
    yclick ygap yhoverformat ypad yperiod yperiod0 yperiodalignment yref yshift z zauto zeroline zerolinecolor
    zerolinelayer zerolinewidth zhoverformat zmax zmid zmin zoom zorder zsmooth
""")
